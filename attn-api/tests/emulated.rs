//! Apart from the other registry tests, since registrations hold for a whole program.

use std::sync::Arc;

use attn_api::backend::{Prepared, Problem};
use attn_api::{
    Attention, AttentionBackend, DType, Feature, Features, Hints, Layout, Result, Tensors, View,
    ViewMut, register_backend, registry,
};

struct Named(&'static str, Vec<Feature>);

impl AttentionBackend for Named {
    fn name(&self) -> &str {
        self.0
    }

    fn device(&self) -> String {
        self.0.into()
    }

    fn is_emulated(&self) -> bool {
        self.0 == "emulated"
    }

    fn features(&self) -> Features {
        Features::new(self.1.clone(), 1)
    }

    fn plan(&self, _: &Problem, _: &Hints) -> Result<Prepared> {
        unreachable!("choosing plans nothing")
    }
}

register_backend!("real", 0, || Ok(Arc::new(Named("real", vec![Feature::F32]))));
register_backend!("emulated", 50, || {
    Ok(Arc::new(Named("emulated", vec![Feature::F32, Feature::F16])))
});

#[test]
fn an_emulated_device_is_chosen_only_when_no_real_one_will_do() -> Result<()> {
    let chosen = |dtype| {
        let layout = Layout::new(dtype, &[1; 4])?;
        let x = View::placeholder(layout);
        registry::best_for(&Attention::new(), Tensors::new(x, x, x, ViewMut::placeholder(layout)?))
    };
    assert_eq!(registry::best()?.name(), "real");
    assert_eq!(chosen(DType::F32)?.name(), "real");
    assert_eq!(chosen(DType::F16)?.name(), "emulated");
    assert_eq!(registry::named("emulated")?.name(), "emulated");
    Ok(())
}
