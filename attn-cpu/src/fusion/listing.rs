//! A kernel's steps as text, which stands for its source.

use std::fmt::Write;

use attn_api::backend::fusion::{Job, Level, Step};

use super::order::{Stage, Task, is_row_write};

pub(super) fn list(job: &Job, levels: &[Level], stages: &[Stage]) -> String {
    let program = job.program();
    let value = |index: usize| {
        let step = program.steps()[index];
        let inputs: Vec<_> = step.inputs().map(|input| format!("v{}", input.index())).collect();
        let function = program.function(step).unwrap_or_else(|| match step {
            Step::Read(read, _) | Step::Gather(read, _) => match job.reads()[read].tensor() {
                Some(input) => format!("read{read}_{}", job.input_types()[input]),
                None => format!("position{read}"),
            },
            Step::Parameter(parameter, _) => format!("parameter{parameter}"),
            Step::Constant(constant) => format!("constant_{:#x}", constant.to_bits()),
            Step::Reduce(reduction, _) => format!("row_{reduction:?}").to_lowercase(),
            _ => "product".into(),
        });
        format!("v{index} = {function}({})", inputs.join(", "))
    };
    let store = |write: usize| {
        let dtype =
            job.writes()[write].tensor().map(|output| job.output_types()[output].to_string());
        format!("write{write}_{}(v{})", dtype.unwrap_or_default(), program.results()[write].index())
    };
    let uniform = (0..levels.len()).filter(|&step| levels[step] == Level::Uniform);
    let mut lines: Vec<_> = uniform.map(|step| ("once", value(step))).collect();
    for stage in stages {
        lines.extend(stage.row_steps.iter().map(|&step| ("row", value(step))));
        lines.extend(stage.tasks.iter().filter_map(|&task| match task {
            Task::Compute(step) | Task::Fold { step, .. } => Some(("point", value(step))),
            Task::Write(write) => Some(("point", store(write))),
            Task::Spread(_) => None,
        }));
    }
    let row_writes = (0..job.writes().len()).filter(|&write| is_row_write(job, write));
    lines.extend(row_writes.map(|write| ("row", store(write))));
    lines.into_iter().fold(String::new(), |mut text, (level, line)| {
        _ = writeln!(text, "{level:<6}{line}");
        text
    })
}
