//! What compiling did, for a person.

use std::collections::HashMap;
use std::fmt::{self, Write};

use super::node::Id;
use super::{Compiled, Explanation, GroupReport, Refusal, Result};

impl Compiled {
    /// Each kernel, what it saves, and why each near match was refused.
    pub fn explain(&self) -> Explanation {
        let schedule = &self.schedule;
        let (written, nodes, sizes) =
            (&schedule.written, &schedule.nodes, &schedule.written.typical);
        let label = |&id: &Id| written.label(nodes.origins[id]);
        let value = |&id: &Id| {
            format!("{} {}{}", label(&id), nodes[id].dtype, written.shape(&nodes[id].shape))
        };
        let groups = schedule.kernels.iter().map(|kernel| {
            let mut members: Vec<String> = kernel.members.iter().map(label).collect();
            members.dedup();
            GroupReport {
                pattern: kernel.pattern.to_string(),
                nodes: members,
                inputs: kernel.inputs.iter().map(value).collect(),
                outputs: kernel.outputs.iter().map(value).collect(),
                bytes_saved: kernel.savings.bytes(sizes),
                launches_saved: kernel.savings.launches,
                source: None,
            }
        });
        Explanation {
            groups: groups.collect(),
            replacements: schedule
                .replaced
                .iter()
                .map(|(name, id)| (name.to_string(), written.label(*id)))
                .collect(),
            refusals: schedule.refusals.clone(),
            buffers: self.buffers.len(),
            buffer_bytes: self
                .buffers
                .iter()
                .fold(0, |sum, buffer| buffer.bytes(sizes).saturating_add(sum)),
            rates: schedule.rates,
            flow: schedule.kernels.iter().map(|k| [k.inputs.clone(), k.outputs.clone()]).collect(),
            results: schedule.outputs.clone(),
        }
    }

    /// [`explain`](Self::explain) with each kernel's source, which compiles the kernels.
    pub fn explain_with_source(&self) -> Result<Explanation> {
        let (mut explanation, mut sources) = (self.explain(), self.sources()?);
        for (index, group) in explanation.groups.iter_mut().enumerate() {
            group.source = sources.remove(&index);
        }
        Ok(explanation)
    }
}

impl Explanation {
    /// The kernels and the values between them, in Graphviz's language.
    pub fn graphviz(&self) -> String {
        let quoted =
            |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let mut lines = vec!["digraph fused {".to_owned(), "  node [shape=plaintext];".into()];
        let mut values = HashMap::new();
        for (index, (group, [inputs, outputs])) in self.groups.iter().zip(&self.flow).enumerate() {
            let label = quoted(&format!("{}\n\n{}", group.pattern, group.nodes.join("\n")));
            lines.push(format!("  kernel{index} [shape=box, label=\"{label}\"];"));
            for (id, name) in
                inputs.iter().zip(&group.inputs).chain(outputs.iter().zip(&group.outputs))
            {
                if values.insert(id, name).is_none() {
                    let shape = if self.results.contains(id) { ", shape=ellipse" } else { "" };
                    lines.push(format!("  value{id} [label=\"{}\"{shape}];", quoted(name)));
                }
            }
            lines.extend(inputs.iter().map(|id| format!("  value{id} -> kernel{index};")));
            lines.extend(outputs.iter().map(|id| format!("  kernel{index} -> value{id};")));
        }
        lines.join("\n") + "\n}\n"
    }
}

fn megabytes(bytes: usize) -> f64 {
    bytes as f64 / 1e6
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let saved = |of: fn(&GroupReport) -> usize| {
            self.groups.iter().map(of).fold(0, usize::saturating_add)
        };
        writeln!(
            f,
            "{} kernels save {} launches and {:.1} MB of traffic; {} buffers hold {:.1} MB",
            self.groups.len(),
            saved(|group| group.launches_saved),
            megabytes(saved(|group| group.bytes_saved)),
            self.buffers,
            megabytes(self.buffer_bytes),
        )?;
        let rates = self.rates;
        let [bytes, flops] =
            [rates.bytes_per_second(), rates.flops_per_second()].map(|rate| rate / 1e9);
        writeln!(
            f,
            "device: {bytes:.1} GB/s, {flops:.1} GFLOP/s, {:.1} µs a launch",
            rates.launch_seconds() * 1e6
        )?;
        for (index, group) in self.groups.iter().enumerate() {
            let (launches, saved) = (group.launches_saved, megabytes(group.bytes_saved));
            writeln!(
                f,
                "\n{index}. {}: saves {launches} launches and {saved:.1} MB",
                group.pattern
            )?;
            for (title, names) in
                [("of", &group.nodes), ("reads", &group.inputs), ("writes", &group.outputs)]
            {
                writeln!(
                    f,
                    "   {title} {}",
                    if names.is_empty() { "nothing".into() } else { names.join(", ") }
                )?;
            }
            for line in group.source.iter().flat_map(|source| source.lines()) {
                writeln!(f, "   | {line}")?;
            }
        }
        if !(self.replacements.is_empty() && self.refusals.is_empty()) {
            f.write_char('\n')?;
        }
        for (pattern, node) in &self.replacements {
            writeln!(f, "replaced {pattern} at {node}")?;
        }
        for Refusal { pattern, node, reason } in &self.refusals {
            writeln!(f, "refused {pattern} at {node}: {reason}")?;
        }
        Ok(())
    }
}
