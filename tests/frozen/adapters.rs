// FROZEN: this file stands for code that others have written against a release. Never edit it; if
// it stops passing, the change is what is wrong. See docs/compatibility.md.

//! Programs that use the optional features. Scores are all equal, so each output is the mean of the
//! values that its row sees.

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

const VALUES: [f32; 3] = [2.0, 4.0, 9.0];

#[track_caller]
fn assert_near(got: &[f32], want: [f32; 3]) {
    let is_near = got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-4);
    assert!(is_near && got.len() == want.len(), "{got:?} is not {want:?}");
}

#[cfg(feature = "candle")]
#[test]
fn candle() -> Result {
    use attn_kit::candle::{Attention, Forward, KvCache};
    use attn_kit::{CacheConfig, DType, Hints, registry};
    use candle_core::{Device, Tensor, Var};

    let flat = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
    let values = Var::from_slice(&VALUES, (1, 1, 3, 1), &Device::Cpu)?;
    let (zeros, causal) = (values.zeros_like()?, Attention::new().causal());

    let (y, lse) = causal.forward_with_lse(&zeros, &zeros, &values)?;
    assert_near(&flat(&y)?, [2.0, 3.0, 5.0]);
    assert_near(&flat(&lse.exp()?)?, [1.0, 2.0, 3.0]);
    let (hints, tiled) = (Hints::new().with_batch_invariance(), registry::named("tiled")?);
    let constants = values.as_tensor().detach();
    for route in [causal.hinted(&hints), causal.composed(), causal.copied_to(&tiled)] {
        assert_near(&flat(&route.forward(&zeros, &zeros, &constants)?)?, [2.0, 3.0, 5.0]);
    }
    let gradients = (causal.forward(&zeros, &zeros, &values)? * 6.0)?.sum_all()?.backward()?;
    assert_near(&flat(gradients.get(&values).unwrap())?, [11.0, 5.0, 2.0]);

    let mut cache = KvCache::new(&Device::Cpu, &CacheConfig::new(1, 1, 1, DType::F32, 1))?;
    let sequence = cache.add();
    let mut step = cache.step(&[(sequence, 3)])?;
    let q = step.append(0, &zeros, &zeros, Some(&constants))?;
    assert_near(&flat(&step.attend(0, &causal, &q)?)?, [2.0, 3.0, 5.0]);
    Ok(step.commit()?)
}

#[cfg(feature = "ndarray")]
#[test]
fn ndarray() -> Result {
    use attn_kit::ndarray::{Attention, Forward};
    use ndarray::Array4;

    let values = Array4::from_shape_vec((1, 1, 3, 1), VALUES.into())?;
    let zeros = Array4::<f32>::zeros(values.dim());
    let y = Attention::new().causal().forward(&zeros, &zeros, &values)?;
    assert_near(&Vec::from_iter(y), [2.0, 3.0, 5.0]);
    Ok(())
}

#[cfg(feature = "fusion")]
#[test]
fn fusion() -> Result {
    use attn_kit::fusion::{Engine, Graph};
    use attn_kit::{DType, View, registry};

    let graph = Graph::new();
    let length = graph.dim("length", 8)?;
    let x = graph.input("x", DType::F32, (length, 1))?;
    let v = graph.input("v", DType::F32, (length, 1))?;
    let scores =
        graph.tril2(length, DType::Bool)?.where_cond(x.matmul(x.t()?)?, f64::NEG_INFINITY)?;
    let y = (scores.softmax(-1)?.matmul(v)? + v)?;

    let mut compiled = Engine::new(registry::named("cpu")?)?.compile(&graph, &[y])?;
    let inputs = [View::from_slice(&[0.0_f32; 3], &[3, 1])?, View::from_slice(&VALUES, &[3, 1])?];
    assert_near(&compiled.call(&inputs)?[0].to_f32().wait()?, [4.0, 7.0, 14.0]);
    Ok(())
}
