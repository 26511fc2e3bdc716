//! Picks a label from a prompt's embedding.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Result, invalid};

/// Steps of accelerated gradient descent. At this penalty they shrink the excess loss about 10,000-fold.
const STEPS: usize = 300;
/// The L2 penalty, on embeddings scaled to a mean squared norm of 1.
const PENALTY: f64 = 1e-3;

/// Multinomial logistic regression from embeddings to labels: one dot product for each label.
#[derive(Clone, Debug, PartialEq)]
pub struct Predictor {
    labels: Vec<String>,
    /// For each label, its weights and its bias.
    lines: Vec<(Vec<f32>, f32)>,
}

/// One label's part, as a file holds it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Class {
    label: String,
    bias: f32,
    weights: Vec<f32>,
}

impl Predictor {
    /// Fits labelled embeddings, all of one length. The same samples give the same predictor.
    pub fn fit(samples: &[(impl AsRef<[f32]>, impl AsRef<str>)]) -> Result<Self> {
        let Some((first, _)) = samples.first() else { return invalid("samples", "there are none") };
        let (size, count) = (first.as_ref().len(), samples.len() as f64);
        samples
            .iter()
            .try_for_each(|(embedding, _)| check("embedding", embedding.as_ref(), size))?;
        let labels: BTreeSet<&str> = samples.iter().map(|(_, label)| label.as_ref()).collect();
        let labels: Vec<&str> = labels.into_iter().collect();

        // Centred and scaled, with a last feature of 1 for the bias, a step of 1 is always stable.
        let column =
            |n: usize| samples.iter().map(move |(embedding, _)| f64::from(embedding.as_ref()[n]));
        let means: Vec<f64> = (0..size).map(|n| column(n).sum::<f64>() / count).collect();
        let squares: f64 =
            (0..size).map(|n| column(n).map(|x| (x - means[n]).powi(2)).sum::<f64>()).sum();
        let scale = if squares > 0.0 { (count / squares).sqrt() } else { 0.0 };
        let points = samples.iter().map(|(embedding, label)| {
            let features = embedding
                .as_ref()
                .iter()
                .zip(&means)
                .map(|(&x, mean)| (f64::from(x) - mean) * scale);
            (features.chain([1.0]).collect(), labels.partition_point(|&own| own < label.as_ref()))
        });
        let weights = descend(&points.collect::<Vec<_>>(), labels.len());

        let classes = labels.iter().zip(weights.chunks(size + 1)).map(|(&label, line)| Class {
            label: label.into(),
            bias: (line[size] - scale * dot(line, &means)) as f32,
            weights: line[..size].iter().map(|weight| (weight * scale) as f32).collect(),
        });
        Self::from_classes(classes.collect())
    }

    pub(super) fn from_classes(classes: Vec<Class>) -> Result<Self> {
        let Some(first) = classes.first() else { return invalid("predictor", "it has no labels") };
        let mut seen = std::collections::HashSet::new();
        for class in &classes {
            if !seen.insert(&class.label) {
                return invalid("predictor", format!("it lists `{}` twice", class.label));
            }
            check("predictor", &class.weights, first.weights.len())?;
            check("predictor", &[class.bias], 1)?;
        }
        let (labels, lines) = classes.into_iter().map(|c| (c.label, (c.weights, c.bias))).unzip();
        Ok(Self { labels, lines })
    }

    pub(super) fn classes(&self) -> Vec<Class> {
        let all = self.labels.iter().cloned().zip(self.lines.iter().cloned());
        all.map(|(label, (weights, bias))| Class { label, bias, weights }).collect()
    }

    /// The labels.
    pub fn labels(&self) -> &[String] {
        &self.labels
    }

    /// The probability of each of the [labels](Self::labels).
    pub fn probabilities(&self, embedding: &[f32]) -> Result<Vec<f64>> {
        check("embedding", embedding, self.lines[0].0.len())?;
        let logit = |(weights, bias): &(Vec<f32>, f32)| dot(weights, embedding) + f64::from(*bias);
        Ok(softmax(self.lines.iter().map(logit).collect()))
    }

    /// The likeliest label.
    pub fn predict(&self, embedding: &[f32]) -> Result<&str> {
        let all = self.probabilities(embedding)?.into_iter().zip(&self.labels);
        Ok(all.max_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a label").1)
    }
}

fn check(what: &'static str, values: &[f32], size: usize) -> Result<()> {
    if values.is_empty() || values.len() != size {
        return invalid(what, format!("it has {} values, but needs {}", values.len(), size.max(1)));
    }
    match values.iter().position(|value| !value.is_finite()) {
        Some(place) => invalid(what, format!("its value {place} is {}", values[place])),
        None => Ok(()),
    }
}

fn dot<T: Copy + Into<f64>>(a: &[T], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * b.into()).sum()
}

fn softmax(mut logits: Vec<f64>) -> Vec<f64> {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    logits.iter_mut().for_each(|logit| *logit = (*logit - top).exp());
    let sum: f64 = logits.iter().sum();
    logits.into_iter().map(|weight| weight / sum).collect()
}

/// Nesterov's method on the penalised cross-entropy of features and their classes.
fn descend(points: &[(Vec<f64>, usize)], classes: usize) -> Vec<f64> {
    let size = points[0].0.len();
    let momentum = (1.0 - PENALTY.sqrt()) / (1.0 + PENALTY.sqrt());
    let (mut weights, mut ahead) = (vec![0.0; classes * size], vec![0.0; classes * size]);
    for _ in 0..STEPS {
        let mut next: Vec<f64> = ahead.iter().map(|weight| weight * (1.0 - PENALTY)).collect();
        for (features, class) in points {
            let mut errors = softmax(ahead.chunks(size).map(|line| dot(line, features)).collect());
            errors[*class] -= 1.0;
            for (line, error) in next.chunks_mut(size).zip(errors) {
                let step = error / points.len() as f64;
                line.iter_mut().zip(features).for_each(|(weight, x)| *weight -= step * x);
            }
        }
        ahead = next.iter().zip(&weights).map(|(new, old)| new + momentum * (new - old)).collect();
        weights = next;
    }
    weights
}
