use std::fmt;

/// From a cell that keeps nothing to one that keeps everything.
const SHADES: [(char, &str); 5] =
    [('·', "#f1f3f6"), ('░', "#b9cbe6"), ('▒', "#7fa0d1"), ('▓', "#4873b5"), ('█', "#173f7f")];

/// The longer side of an image, in pixels.
const IMAGE_SIDE: usize = 256;

/// A drawing of a mask, with queries running down and keys across. It displays as text.
///
/// Only a cell that keeps nothing has the lightest shade, and only one that keeps everything has
/// the darkest.
#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub(crate) size: [usize; 2],
    pub(crate) shares: Vec<f64>,
}

impl Picture {
    /// The number of rows and columns of cells.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The kept share of each cell, row by row, for drawing in any other format.
    pub fn shares(&self) -> &[f64] {
        &self.shares
    }

    /// The text of an SVG image.
    pub fn to_svg(&self) -> String {
        let mut paths = SHADES.map(|_| String::new());
        for (y, row) in self.rows().enumerate() {
            let mut x = 0;
            for run in row.chunk_by(|&a, &b| shade(a) == shade(b)) {
                paths[shade(run[0])] += &format!("M{x} {y}h{0}v1h-{0}z", run.len());
                x += run.len();
            }
        }
        let [rows, columns] = self.size;
        paths[0] = format!("M0 0h{columns}v{rows}H0z");
        let scale = (IMAGE_SIDE / rows.max(columns).max(1)).max(1);
        let (width, height) = (scale * columns, scale * rows);
        let drawn = paths.iter().zip(SHADES).filter(|(path, _)| !path.is_empty());
        let body: String =
            drawn.map(|(path, (_, fill))| format!("<path fill='{fill}' d='{path}'/>\n")).collect();
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
             viewBox='0 0 {columns} {rows}' shape-rendering='crispEdges'>\n{body}</svg>\n"
        )
    }

    fn rows(&self) -> impl Iterator<Item = &[f64]> {
        self.shares.chunks(self.size[1].max(1))
    }
}

impl fmt::Display for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line =
            |row: &[f64]| row.iter().map(|&share| SHADES[shade(share)].0).collect::<String>();
        self.rows().try_for_each(|row| writeln!(f, "{}", line(row)))
    }
}

fn shade(share: f64) -> usize {
    if share == 1.0 { 4 } else { (3.0 * share).ceil() as usize }
}
