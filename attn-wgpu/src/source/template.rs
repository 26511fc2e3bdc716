//! The two things that the kernels need and WGSL lacks.
//!
//! - Lines between `#if FLAG`, `#else` and `#endif` are kept or dropped, since WGSL checks even
//!   dead code against the device's features.
//! - `for (var i = 0u; i < A * B; i++) { // unroll` is written out, since an array stays in
//!   registers only if every index into it is a constant. The body ends at the next line with the
//!   loop's indentation.

use std::fmt::Write;

/// Named constants and conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Settings {
    pub(crate) sizes: Vec<(&'static str, usize)>,
    pub(crate) flags: Vec<(&'static str, bool)>,
    /// Keeps all but the shortest loops, and hides their bounds from the driver's own unrolling.
    pub(crate) is_compact: bool,
}

impl Settings {
    /// Every setting as a WGSL constant.
    pub(crate) fn declarations(&self) -> String {
        let sizes = self.sizes.iter().map(|(name, size)| format!("const {name} = {size}u;\n"));
        let flags = self.flags.iter().map(|(name, flag)| format!("const {name} = {flag};\n"));
        sizes.chain(flags).collect()
    }

    pub(crate) fn expand(&self, template: &str) -> String {
        let mut conditions: Vec<bool> = Vec::new();
        let mut lines = Vec::new();
        for line in template.lines() {
            if let Some(flag) = line.strip_prefix("#if ") {
                conditions.push(flag.parse().unwrap_or_else(|_| lookup(&self.flags, flag)));
            } else if line == "#else" {
                let last = conditions.last_mut().expect("`#else` follows an `#if`");
                *last = !*last;
            } else if line == "#endif" {
                conditions.pop();
            } else if conditions.iter().all(|&holds| holds) {
                lines.push(line);
            }
        }
        let mut source = String::new();
        self.unroll(&lines, &mut source);
        source
    }

    fn unroll(&self, mut lines: &[&str], source: &mut String) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            let header = line.split("; ").nth(1).and_then(|test| test.split_once(" < "));
            let Some((counter, bound)) = header.filter(|_| line.contains("for (")) else {
                source.extend([line, "\n"]);
                continue;
            };
            let factor = |name: &str| name.parse().unwrap_or_else(|_| lookup(&self.sizes, name));
            let turns =
                line.ends_with("// unroll").then(|| bound.split(" * ").map(factor).product());
            let is_short = |turns: &usize| *turns <= 2 || bound.parse::<usize>().is_ok();
            let Some(turns) = turns.filter(|turns| !self.is_compact || is_short(turns)) else {
                let hidden = if self.is_compact { "call.zero + " } else { "" };
                source.extend([&line.replacen(" < ", &format!(" < {hidden}"), 1), "\n"]);
                continue;
            };
            let indent = &line[..line.len() - line.trim_start().len()];
            let end = rest.iter().position(|line| line.strip_prefix(indent) == Some("}"));
            let (body, after) = rest.split_at(end.expect("an unrolled loop has an end"));
            for turn in 0..turns {
                writeln!(source, "{indent}{{ const {counter} = {turn}u;").expect("strings grow");
                self.unroll(body, source);
                source.extend([indent, "}\n"]);
            }
            lines = &after[1..];
        }
    }
}

fn lookup<T: Copy>(settings: &[(&str, T)], name: &str) -> T {
    let found = settings.iter().find(|(known, _)| *known == name);
    found.unwrap_or_else(|| panic!("a kernel names `{name}`, which no shape sets")).1
}

#[cfg(test)]
mod tests {
    use super::Settings;

    #[test]
    fn conditions_nest_and_loops_are_written_out() {
        let (sizes, flags) = (vec![("N", 1)], vec![("ON", true), ("OFF", false)]);
        let settings = Settings { sizes, flags, is_compact: false };
        let template = "for (var i = 0u; i < 2 * N; i++) { // unroll\n\
            #if OFF\n#if ON\n a\n#endif\n#else\n b\n#endif\n}\nc";
        assert_eq!(
            settings.expand(template),
            "{ const i = 0u;\n b\n}\n{ const i = 1u;\n b\n}\nc\n"
        );
    }
}
