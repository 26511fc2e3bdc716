use attn_api::{AttentionBackend, DType, Hints};
use attn_conformance::{Case, Suite};

use super::{Outcome, check, check_each_family, is_required, open, open_as, report_skip, shared};

/// The small suite. Training compiles several kernels a check, so a family has a third of those
/// checks, from the `turn`-th on, in one type.
fn sample((trained_type, turn): (DType, usize)) -> Suite<'static> {
    let small = Suite::new().small();
    let mut training = small.names();
    training.retain(|name| name.contains("backward/") || name.starts_with("dropout/"));
    let own_type = training.iter().filter(|name| name.ends_with(&format!("/{trained_type}")));
    let share = Vec::from_iter(own_type.skip(turn).step_by(3));
    training.iter().filter(|name| !share.contains(name)).fold(small, Suite::except)
}

fn conforms(family: &str, training: (DType, usize)) {
    let Some(backend) = open() else { return };
    if !backend.families().contains(&family) {
        let reason = format!("{} has no family `{family}`", backend.device());
        assert!(!is_required(), "{reason}");
        return report_skip(reason);
    }
    // A software driver takes over ten minutes to compile the whole suite's kernels.
    let is_sampled = backend.is_emulated() && std::env::var_os("ATTN_WHOLE_SUITE").is_none();
    let suite = if is_sampled { sample(training) } else { Suite::new() };
    let report = suite.family(family).run(&shared(&backend));
    assert!(report.is_success() && report.declined() == 0, "{report}");
    println!("{}{report}", if is_sampled { "small suite: " } else { "" });
}

#[test]
fn cooperative_conforms() {
    conforms("cooperative", (DType::F16, 0));
}

#[test]
fn subgroup_conforms() {
    conforms("subgroup", (DType::BF16, 1));
}

#[test]
fn core_conforms() {
    conforms("core", (DType::F32, 2));
}

/// `ATTN_CASES` names a folder of case files with expected values.
#[test]
fn case_files_pass() -> Outcome {
    let Some(folder) = std::env::var_os("ATTN_CASES") else {
        report_skip("ATTN_CASES is not set");
        return Ok(());
    };
    let Some(backend) = open() else { return Ok(()) };
    let files = attn_conformance::case_files(folder)?;
    assert!(!files.is_empty());
    for file in &files {
        let case = Case::load(file)?;
        let checked = case.run(&shared(&backend)).and_then(|found| case.check_expected(&found));
        checked.map_err(|error| format!("{}: {error}", file.display()))?;
    }
    println!("{} case files pass", files.len());
    Ok(())
}

/// Scores far enough apart that the running maximum has to move.
fn steep(shape: [usize; 6]) -> attn_conformance::Result<Case> {
    Ok(Case::random(shape, DType::F16, 1)?.scale(0.8).causal())
}

/// A software adapter gets small, compact kernels, so the suite alone would never run these there.
#[test]
fn the_kernels_for_real_gpus_are_right() -> Outcome {
    let Some(backend) = open_as(|device| device.kind = wgpu::DeviceType::DiscreteGpu) else {
        return Ok(());
    };
    let core = Hints::new().with_family("core");
    check(&backend, &steep([1, 1, 1, 70, 150, 64])?, &core)?;
    check(&backend, &steep([1, 8, 1, 1, 600, 128])?, &core)?;
    check(&backend, &steep([1, 1, 1, 70, 150, 32])?, &Hints::new())?;
    // Teams of 8, which the narrowest subgroups span, and rows that each see other keys.
    check_each_family(&backend, &steep([1, 2, 1, 3, 600, 64])?.window(300, 0))?;
    Ok(())
}

#[test]
fn a_driver_may_pick_any_subgroup_width_that_it_lists() -> Outcome {
    let widen = |widths: std::ops::RangeInclusive<usize>| widths.start() / 2..=widths.end() * 2;
    let Some(backend) =
        open_as(|device| device.subgroup_widths = device.subgroup_widths.take().map(widen))
    else {
        return Ok(());
    };
    let case = steep([1, 2, 1, 40, 150, 64])?;
    check_each_family(&backend, &case)?;
    check(&backend, &case.random_d_out(0)?, &Hints::new())?;
    Ok(())
}

#[test]
fn metal_s_scalar_cells_are_right() -> Outcome {
    let Some(backend) = open_as(|device| device.is_metal = true) else { return Ok(()) };
    check(&backend, &steep([1, 2, 1, 40, 150, 64])?, &Hints::new())?;
    Ok(())
}
