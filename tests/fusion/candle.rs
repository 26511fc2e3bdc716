//! Graphs on candle tensors, against candle's own operations.

use attn_kit::DType;
use attn_kit::fusion::{Engine, Error, Graph, Value};
use candle_core::{Device, Result, Tensor, Var};

use crate::formulas;

fn devices() -> Vec<Device> {
    let gpu = cfg!(feature = "candle-cuda").then(|| Device::new_cuda(0).unwrap());
    [Device::Cpu].into_iter().chain(gpu).collect()
}

fn waves(shape: &[usize], device: &Device) -> Result<Tensor> {
    let len = shape.iter().product::<usize>() as f32;
    Tensor::arange(0.0, len, device)?.affine(1.7, len.into())?.sin()?.reshape(shape)
}

#[test]
fn operations_mean_what_candle_s_do() -> Result<()> {
    let graph = Graph::new();
    let x = graph.input("x", DType::F32, (graph.dim("batch", 2)?, 4, 6, 8))?;
    let ids = graph.input("ids", DType::I32, [3])?;
    let outputs = [
        formulas::rope(x, false)?,
        formulas::rope(x, true)?,
        x.permute([2, 0, 3, 1])?.narrow(2, 1, 5)?.flatten_from(1)?.gelu()?,
        Value::cat(&[x.gelu_erf()?, x.narrow(2, 1, 2)?.silu()?], 2)?.softmax(2)?,
        x.index_select(ids, 2)?.matmul(x.t()?)?.min(1)?,
        formulas::repeat_heads(x, 3)?.powf(3.0)?.sum(0)?,
    ];
    for device in devices() {
        let x = waves(&[2, 6, 4, 9], &device)?.transpose(1, 2)?.narrow(3, 1, 8)?;
        let (ids, cos) = (Tensor::new(&[5_u32, 0, 2], &device)?, waves(&[6, 4], &device)?);
        let sin = cos.cos()?;
        let mut compiled = Engine::for_device(&device)?.compile(&graph, &outputs)?;
        let got = compiled.forward(&[&x, &ids, &cos, &sin, &cos, &sin])?;
        let x = x.contiguous()?;
        let expected = [
            candle_nn::rotary_emb::rope(&x, &cos, &sin)?,
            candle_nn::rotary_emb::rope_i(&x, &cos, &sin)?,
            x.permute([2, 0, 3, 1])?.narrow(2, 1, 5)?.flatten_from(1)?.gelu()?,
            candle_nn::ops::softmax(
                &Tensor::cat(&[x.gelu_erf()?, x.narrow(2, 1, 2)?.silu()?], 2)?,
                2,
            )?,
            x.index_select(&ids, 2)?.matmul(&x.t()?)?.min(1)?,
            candle_transformers::utils::repeat_kv((x.sqr()? * &x)?, 3)?.sum(0)?,
        ];
        for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
            let differences = (got - expected)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
            assert!(differences.iter().all(|&difference| difference < 1e-5), "output {index}");
        }
    }
    Ok(())
}

#[test]
fn a_trainable_input_is_refused() -> Result<()> {
    let graph = Graph::new();
    let y = graph.input("weight", DType::F32, [2])?.exp()?;
    let mut compiled = Engine::for_device(&Device::Cpu)?.compile(&graph, &[y])?;
    let weight = Var::new(&[0.0_f32, 0.0], &Device::Cpu)?;
    for tracked in [weight.as_tensor(), &weight.neg()?] {
        let refusal = compiled.forward(&[tracked]).unwrap_err();
        assert!(matches!(refusal, Error::Trainable { name, .. } if name == "weight"));
    }
    assert_eq!(compiled.forward(&[&weight.detach()])?[0].to_vec1::<f32>()?, [1.0, 1.0]);
    let wide = weight.detach().to_dtype(candle_core::DType::F64)?;
    assert!(
        compiled
            .forward(&[&wide])
            .unwrap_err()
            .to_string()
            .contains("input `weight`: no kernel reads f64")
    );
    Ok(())
}
