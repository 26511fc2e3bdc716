//! The results, as a file, a table and a plot.

use std::fmt::{self, Write};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Series {
    Dense,
    Calibrated,
    Random,
    TopMass,
    DenseDecode,
    TopPages,
}

impl Series {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dense => "dense",
            Self::Calibrated => "calibrated heads",
            Self::Random => "random heads",
            Self::TopMass => "top mass",
            Self::DenseDecode => "dense decode",
            Self::TopPages => "top pages, decode",
        }
    }

    /// What its times are compared with.
    pub fn baseline(self) -> Self {
        match self {
            Self::DenseDecode | Self::TopPages => Self::DenseDecode,
            _ => Self::Dense,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Point {
    pub series: Series,
    /// The budget, the share of the mass, or the pages.
    pub setting: f64,
    /// Which shuffle the random heads are.
    pub seed: u64,
    pub perplexity: f64,
    /// The perplexity of the worst of several shuffles.
    pub worst: Option<f64>,
    /// The share of the causal scores or blocks that it kept.
    pub kept: f64,
    /// Of all layers: for the whole text, or in decode for its mean token.
    pub seconds: Option<f64>,
    /// From the dense time and the work lists, for head tables.
    pub estimate: Option<f64>,
}

/// What the perplexities are of.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Scored {
    pub tokens: Vec<u32>,
    pub tables: Vec<String>,
}

/// It holds each stage's inputs, so that a later stage cannot go on from those of another run.
#[derive(Serialize, Deserialize)]
pub struct Results {
    pub model: String,
    /// What the times are for.
    pub device: Option<String>,
    pub points: Vec<Point>,
    /// The tokens that the profile was calibrated on.
    pub sample: Vec<u32>,
    pub scored: Option<Scored>,
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, text)
        .and_then(|()| fs::rename(&draft, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

impl Results {
    pub fn new(model: &str, sample: Vec<u32>) -> Self {
        Self { model: model.into(), device: None, points: Vec::new(), sample, scored: None }
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("results.json");
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(&path)?)?) };
        read().with_context(|| format!("cannot read {}; run `--stage calibrate`", path.display()))
    }

    /// The plot is written with them, and is empty until they have times.
    pub fn save(&self, folder: &Path) -> Result<()> {
        replace(&folder.join("results.json"), &serde_json::to_string_pretty(self)?)?;
        replace(&folder.join("plot.svg"), &self.to_svg()?)
    }

    /// The rise in perplexity in percent, and the share of the dense time.
    fn relative(&self, point: &Point) -> (Option<f64>, Option<f64>) {
        let dense = self.points.iter().find(|dense| dense.series == point.series.baseline());
        let rise = dense.map(|dense| 100.0 * (point.perplexity / dense.perplexity - 1.0));
        (rise, dense.and_then(|dense| Some(point.seconds? / dense.seconds?)))
    }

    /// Perplexity against measured time. The vertical axis is linear near 0, and then logarithmic.
    fn to_svg(&self) -> Result<String, fmt::Error> {
        const CURVES: [(Series, &str); 4] = [
            (Series::Calibrated, "#0072b2"),
            (Series::Random, "#999999"),
            (Series::TopMass, "#d55e00"),
            (Series::TopPages, "#009e73"),
        ];
        let places = |series| {
            let points = self.points.iter().filter(move |point| point.series == series);
            points.filter_map(|point| {
                let (rise, share) = self.relative(point);
                Some((share?, rise.filter(|rise| rise.is_finite())?, point.setting))
            })
        };
        let all = || CURVES.iter().flat_map(|&(series, _)| places(series));
        let right = all().fold(1.0, |most, (share, ..)| share.max(most));
        let (low, high) =
            all().fold((0.0, 10.0), |(low, high), (_, rise, _)| (rise.min(low), rise.max(high)));
        let x = |share: f64| 80.0 + 600.0 * share / right;
        let y =
            |rise: f64| 400.0 - 360.0 * (rise.asinh() - low.asinh()) / (high.asinh() - low.asinh());

        let mut svg = String::from(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 720 460' font-family='sans-serif' \
             font-size='12'>\n<rect width='720' height='460' fill='white'/>\n\
             <text x='380' y='445' text-anchor='middle'>measured attention time, as a share of dense</text>\n\
             <text transform='translate(16 220) rotate(-90)' text-anchor='middle'>perplexity over dense</text>\n",
        );
        let rises = [0.0, 1.0, 2.0, 5.0].into_iter().chain((1..9).map(|power| 10_f64.powi(power)));
        for rise in rises.filter(|&rise| rise <= high) {
            let y = y(rise);
            writeln!(svg, "<path d='M80 {y:.1}H680' stroke='#ddd'/>")?;
            writeln!(svg, "<text x='74' y='{:.1}' text-anchor='end'>+{rise}%</text>", y + 4.0)?;
        }
        for share in (0..=5).map(|fifth| f64::from(fifth) / 5.0 * right.floor()) {
            let x = x(share);
            writeln!(svg, "<path d='M{x:.1} 40V400' stroke='#ddd'/>")?;
            writeln!(svg, "<text x='{x:.1}' y='420' text-anchor='middle'>{share:.1}</text>")?;
        }
        for (index, (series, colour)) in CURVES.into_iter().enumerate() {
            writeln!(
                svg,
                "<g fill='{colour}'>\n<text x='{}' y='22'>● {}</text>",
                80 + 150 * index,
                series.name()
            )?;
            let line: Vec<_> = places(series)
                .map(|(share, rise, _)| format!("{:.1},{:.1}", x(share), y(rise)))
                .collect();
            writeln!(
                svg,
                "<polyline points='{}' fill='none' stroke='{colour}' stroke-width='2'/>",
                line.join(" ")
            )?;
            for (x, y, setting) in
                places(series).map(|(share, rise, setting)| (x(share), y(rise), setting))
            {
                writeln!(svg, "<circle cx='{x:.1}' cy='{y:.1}' r='4'/>")?;
                writeln!(
                    svg,
                    "<text x='{:.1}' y='{:.1}' font-size='10'>{setting}</text>",
                    x + 5.0,
                    y - 5.0
                )?;
            }
            svg += "</g>\n";
        }
        Ok(svg + "</svg>\n")
    }
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tokens, device) = (self.sample.len(), self.device.as_deref().unwrap_or("nothing yet"));
        writeln!(f, "{}, {tokens} tokens; times on {device}\n", self.model)?;
        f.write_str(
            "| Attention         | Setting | Kept | Perplexity |    Change | Worst shuffle | Time, ms | Estimate, ms | Speed-up |\n\
             |-------------------|--------:|-----:|-----------:|----------:|--------------:|---------:|-------------:|---------:|\n",
        )?;
        for point in &self.points {
            let Point { series, setting, perplexity, kept, .. } = *point;
            let (name, (rise, share)) = (series.name(), self.relative(point));
            let setting =
                if series == series.baseline() { String::new() } else { setting.to_string() };
            let rise = rise.map_or(String::new(), |rise| format!("{rise:+.2}%"));
            let worst = point.worst.map_or(String::new(), |worst| format!("{worst:.3}"));
            let speed_up = share.map_or(String::new(), |share| format!("{:.2}", share.recip()));
            let digits = if series.baseline() == Series::DenseDecode { 2 } else { 1 };
            let [time, estimate] = [point.seconds, point.estimate].map(|seconds| {
                seconds.map_or(String::new(), |seconds| format!("{:.digits$}", 1e3 * seconds))
            });
            write!(f, "| {name:17} | {setting:>7} | {kept:.2} | {perplexity:10.3} | {rise:>9} ")?;
            writeln!(f, "| {worst:>13} | {time:>8} | {estimate:>12} | {speed_up:>8} |")?;
        }
        Ok(())
    }
}
