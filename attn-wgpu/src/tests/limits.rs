//! Devices with little room.

use attn_api::expr::Slot;
use attn_api::{Attention, AttentionBackend, DType, Error, Hints, Layout, Tensors, View, ViewMut};
use attn_conformance::{Case, HostTensor, Shape, Suite};

use super::{Outcome, check, check_each_family, open, open_with, pattern, problem, shared};
use crate::WgpuBackend;
use crate::commands::Command;

fn open_with_bindings_of(bytes: u64) -> Option<WgpuBackend> {
    open_with(|device| device.required_limits.max_storage_buffer_binding_size = bytes)
}

/// The commands of one run.
fn commands(backend: &WgpuBackend, case: &Case) -> attn_conformance::Result<Vec<Command>> {
    let mut resident = case.upload(&shared(backend))?;
    let mut plan = resident.plan(&Hints::new())?;
    Ok(backend.context.capture(|| resident.run(&mut plan))?.1)
}

#[test]
fn the_default_limits_leave_room_for_every_option() -> Outcome {
    let Some(backend) = open_with(|device| *device = Default::default()) else { return Ok(()) };
    assert_eq!(backend.families(), ["core"]);
    for queries in [1, 20] {
        let case = Case::random([2, 4, 2, queries, 90, 512], DType::F8E4M3, 0)?
            .bias(pattern(DType::BF16, &[4, queries, 90]))
            .mask_tensor(pattern(DType::Bool, &[queries, 90]))
            .key_padding(pattern(DType::I64, &[2, 90]))
            .sinks(pattern(DType::F16, &[4]))
            .alibi(&[0.1, 0.2, 0.3, 0.4]);
        assert!(check(&backend, &case, &Hints::new())?.shared_memory() <= 16 << 10);
    }
    Ok(())
}

#[test]
fn the_default_limits_leave_room_for_training_and_serving() -> Outcome {
    let Some(backend) = open_with(|device| *device = Default::default()) else { return Ok(()) };
    let trained = Case::random([2, 2, 1, 40, 50, 64], DType::BF16, 0)?
        .bias(pattern(DType::F32, &[2, 40, 50]))
        .mask_tensor(pattern(DType::Bool, &[40, 50]))
        .sinks(pattern(DType::F16, &[2]))
        .dropout(0.2, 1)
        .random_d_out(0)?;
    let latent =
        Case::random(Shape::new([2, 4, 1, 1, 90, 576]).with_value_size(512), DType::F16, 0)?
            .bias(pattern(DType::F32, &[90]))
            .values_in_keys()?
            .quantised(DType::I8)?
            .paged(16);
    for case in [trained, latent] {
        assert!(check(&backend, &case, &Hints::new())?.shared_memory() <= 16 << 10);
    }
    Ok(())
}

#[test]
fn gradients_may_be_larger_than_a_binding() -> Outcome {
    let Some(backend) = open_with_bindings_of(40 << 10) else { return Ok(()) };
    // Neither one head's rows fit, nor its keys.
    let long = Case::random([1, 2, 1, 330, 340, 64], DType::F16, 0)?.causal().random_d_out(0)?;
    assert!(check(&backend, &long, &Hints::new())?.splits() > 1);
    // Every LSE is large, so each row is summed again, a part at a time.
    let wide = Case::random([1, 2, 1, 20, 520, 64], DType::F16, 1)?;
    for shape in [[2, 20, 520], [1, 20, 520]] {
        let values = pattern(DType::F32, &shape).to_f32().into_iter().map(|value| value - 300.0);
        let bias = HostTensor::from_f32(DType::F32, &Vec::from_iter(values), &shape)?;
        check(&backend, &wide.clone().bias(bias).random_d_out(0)?, &Hints::new())?;
    }
    Ok(())
}

#[test]
fn a_pool_may_be_larger_than_a_binding() -> Outcome {
    let Some(backend) = open_with_bindings_of(40 << 10) else { return Ok(()) };
    for queries in [1, 40] {
        let case = Case::random([2, 2, 1, queries, 400, 64], DType::F16, 0)?.causal().paged(7);
        assert!(check(&backend, &case, &Hints::new())?.splits() > 1);
        // Its parts follow the page ids.
        let refusal = check(&backend, &case, &Hints::new().with_batch_invariance()).unwrap_err();
        assert!(refusal.to_string().contains("with batch invariance"), "{refusal}");
    }
    let operations = Suite::new().filter("append/rope/latent").filter("copy_pages/rows");
    let report = operations.run(&shared(&backend));
    assert!(report.is_success() && report.passed() == 2, "{report}");
    Ok(())
}

#[test]
fn tensors_may_be_larger_than_a_binding() -> Outcome {
    let Some(backend) = open_with_bindings_of(40 << 10) else { return Ok(()) };
    // Every tensor is too large, and one head's keys fit.
    check_each_family(&backend, &Case::random([3, 4, 2, 100, 150, 64], DType::F16, 0)?.causal())?;
    // One head's keys do not fit, and the group's queries lie too far apart to fold.
    let long = Case::random([1, 2, 1, 330, 700, 64], DType::F16, 1)?;
    assert!(check(&backend, &long, &Hints::new())?.splits() > 1);
    let unsplit = check(&backend, &long, &Hints::new().with_splits(1)).unwrap_err();
    assert!(unsplit.to_string().contains("40960 bytes of a binding"), "{unsplit}");
    // Not even one tile fits.
    let wide = Case::random([1, 40, 40, 10, 20, 64], DType::F16, 2)?.position_major();
    assert!(check(&backend, &wide, &Hints::new())?.tile() <= Some((8, 8)));

    let biased = Case::random([2, 2, 1, 70, 150, 64], DType::F16, 3)?;
    check(&backend, &biased.bias(pattern(DType::F32, &[2, 2, 70, 150])), &Hints::new())?;
    Ok(())
}

#[test]
fn partial_results_may_be_larger_than_a_buffer() -> Outcome {
    let Some(backend) = open_with(|device| {
        device.required_limits.max_storage_buffer_binding_size = 80 << 10;
        device.required_limits.max_buffer_size = 256 << 10;
    }) else {
        return Ok(());
    };
    // Each of 660 rows has two parts or more, of 272 bytes.
    let long = Case::random([1, 2, 1, 330, 700, 64], DType::F16, 1)?;
    assert!(check(&backend, &long, &Hints::new())?.splits() > 1);
    // Here every tensor fits, so the items are sorted by length, and their parts differ in number.
    let uneven = Case::random([1, 2, 1, 300, 300, 64], DType::F16, 2)?.causal();
    check(&backend, &uneven, &Hints::new().with_splits(8))?;
    Ok(())
}

#[test]
fn long_prompts_plan_within_the_default_limits() -> Outcome {
    let Some(backend) = open_with(|device| *device = Default::default()) else { return Ok(()) };
    let strides = [0, 128, 32 * 128, 1];
    let layout = Layout::strided(DType::F16, &[1, 32, 20_000, 128], &strides, 0)?;
    let x = View::placeholder(layout);
    let tensors = Tensors::new(x, x, x, ViewMut::placeholder(layout)?);
    let plan = Attention::new().plan(&shared(&backend), tensors)?;
    assert!(plan.choice().splits() > 1);
    Ok(())
}

#[test]
fn a_lookup_across_more_than_a_binding_is_refused() -> Outcome {
    let Some(backend) = open_with_bindings_of(40 << 10) else { return Ok(()) };
    let (slot, table) = (Slot::<f32>::new(), Layout::new(DType::F32, &[20_000])?);
    let attention = Attention::<View<'_>>::new()
        .score(|score, at| score + slot.at([at.row() - at.kv()]))
        .bind(&slot, View::placeholder(table));
    let problem = problem(&attention, DType::F32, 1 << 24, 8)?;
    let Err(error) = backend.plan(&problem, &Hints::new()) else { panic!("it was planned") };
    assert!(error.to_string().contains("40960 bytes of a binding"), "{error}");
    Ok(())
}

#[test]
fn a_long_job_becomes_several_submits() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let case = Case::random([4, 4, 4, 100, 200, 64], DType::F32, 0)?;
    let submits = |backend: &WgpuBackend| {
        commands(backend, &case).map(|all| all.split(|c| matches!(c, Command::Yield)).count())
    };
    assert_eq!(submits(&backend)?, 1);
    let hurried = backend.clone().with_submit_budget(10_000_000);
    assert!(submits(&hurried)? >= 8);
    let [whole, cut] = [backend, hurried].map(|backend| case.run(&shared(&backend)));
    let (whole, cut) = (whole?, cut?);
    case.judge(&cut)?;
    assert_eq!(whole.out().to_f32(), cut.out().to_f32());
    Ok(())
}

#[test]
fn a_long_backward_pass_becomes_several_submits() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let backend = backend.with_submit_budget(1_000_000);
    let case = Case::random([2, 2, 1, 100, 200, 64], DType::F16, 0)?.random_d_out(0)?;
    check(&backend, &case, &Hints::new())?;
    let mut resident = case.upload(&shared(&backend))?;
    let mut plan = resident.plan_backward(&Hints::new())?;
    let ((), commands) = backend.context.capture(|| resident.run_backward(&mut plan))?;
    assert!(commands.split(|command| matches!(command, Command::Yield)).count() >= 8);
    Ok(())
}

#[test]
fn an_oversized_buffer_is_refused() {
    let Some(backend) = open() else { return };
    assert!(matches!(backend.allocate(usize::MAX), Err(Error::LimitExceeded { .. })));
}

#[test]
fn unusable_hints_say_what_there_is() -> Outcome {
    let Some(backend) = open() else { return Ok(()) };
    let case = Case::random([1, 1, 1, 9, 9, 64], DType::F32, 0)?;
    for (hints, words) in [
        (Hints::new().with_family("wgmma"), "no family `wgmma`"),
        (Hints::new().with_tile(3, 5), "no tile of 3 x 5 here, only"),
        (Hints::new().with_shared_memory(64), "the smallest kernel needs"),
    ] {
        let message = check(&backend, &case, &hints).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    let large = problem(&Attention::new(), DType::F32, 1, 577)?;
    assert!(matches!(backend.plan(&large, &Hints::new()), Err(Error::Unsupported { .. })));
    Ok(())
}
