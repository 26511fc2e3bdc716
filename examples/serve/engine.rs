//! Continuous batching: each step takes whatever the running requests have not yet read.

use std::collections::VecDeque;

use anyhow::Result;
use attn_kit::candle::{Attention, KvCache};
use attn_kit::{CacheConfig, DType, Hints, Pairing, Rope, SequenceId};
use candle_core::{Device, Tensor};
use candle_transformers::models::llama::Config;

use crate::network::{Network, ends_text, head_size};

pub const PAGE_SIZE: usize = 16;
/// The most tokens that one sequence adds in a step, so that a long prompt holds nobody up.
const CHUNK: usize = 32;

pub struct Model {
    pub network: Network,
    pub config: Config,
    pub device: Device,
}

impl Model {
    pub fn cache(&self, dtype: DType, pages: usize) -> Result<KvCache> {
        let (config, size) = (&self.config, head_size(&self.config));
        let shape = CacheConfig::new(
            config.num_hidden_layers,
            config.num_key_value_heads,
            size,
            dtype,
            pages,
        );
        let rope = Rope::new(Pairing::Halves, size, config.rope_theta.into());
        let mut cache = KvCache::new(&self.device, &shape.page_size(PAGE_SIZE).rope(rope))?;
        cache.set_hints(Hints::new().with_batch_invariance());
        Ok(cache)
    }

    /// Adds tokens to sequences, and gives the states of them all, end to end.
    pub fn read(
        &self,
        cache: &mut KvCache,
        batch: &[(SequenceId, usize)],
        tokens: &[u32],
    ) -> Result<Tensor> {
        let (mut step, attention) = (cache.step(batch)?, Attention::new().causal());
        let states = self.network.states(tokens, |layer, projections| {
            let [q, k, v] = projections.map(|x| x.transpose(1, 2));
            let q = step.append(layer, &q?, &k?, Some(&v?))?;
            step.attend(layer, &attention, &q)
        })?;
        step.commit()?;
        Ok(states)
    }
}

struct Request {
    /// Its place among the prompts.
    index: usize,
    sequence: SequenceId,
    /// The prompt, and the answer so far.
    text: Vec<u32>,
    /// How much of the text is in the cache.
    read: usize,
}

impl Request {
    fn next_tokens(&self) -> &[u32] {
        &self.text[self.read..self.text.len().min(self.read + CHUNK)]
    }
}

#[derive(Default)]
pub struct Served {
    pub answers: Vec<Vec<u32>>,
    pub steps: usize,
    /// The steps in which one request read its prompt while another decoded.
    pub mixed_steps: usize,
    pub evictions: usize,
}

/// Answers each prompt greedily with up to `tokens` tokens, running at most `width` at once.
pub fn serve(
    model: &Model,
    cache: &mut KvCache,
    prompts: &[Vec<u32>],
    tokens: usize,
    width: usize,
) -> Result<Served> {
    let request = |(index, prompt): (usize, &Vec<u32>)| Request {
        index,
        sequence: cache.add(),
        text: prompt.clone(),
        read: 0,
    };
    let mut waiting: VecDeque<Request> = prompts.iter().enumerate().map(request).collect();
    let mut running: Vec<Request> = Vec::new();
    let mut served = Served { answers: vec![Vec::new(); prompts.len()], ..Served::default() };
    while !(running.is_empty() && waiting.is_empty()) {
        let fits = |next: &mut Request| {
            running.is_empty()
                || running.len() < width && next.text.len() < cache.free_pages() * PAGE_SIZE
        };
        let admitted = waiting.pop_front_if(fits);
        running.extend(admitted);
        let batch_of = |running: &[Request]| -> Vec<_> {
            running.iter().map(|request| (request.sequence, request.next_tokens().len())).collect()
        };
        // The newest request gives up its pages, and will read its text again.
        while running.len() > 1 && cache.pages_needed(&batch_of(&running))? > cache.free_pages() {
            let newest = running.remove(running.len() - 1);
            cache.truncate(newest.sequence, 0)?;
            waiting.push_front(Request { read: 0, ..newest });
            served.evictions += 1;
        }

        let batch = batch_of(&running);
        let new: Vec<u32> = running.iter().flat_map(Request::next_tokens).copied().collect();
        let states = model.read(cache, &batch, &new)?;
        let last_rows = batch.iter().scan(0, |end, (_, count)| {
            *end += *count as u32;
            Some(*end - 1)
        });
        let last = states.index_select(&Tensor::from_iter(last_rows, &model.device)?, 0)?;
        let likeliest = model.network.logits(&last)?.argmax(1)?.to_vec1::<u32>()?;
        let decoding = batch.iter().filter(|(_, count)| *count == 1).count();
        served.mixed_steps += usize::from(0 < decoding && decoding < batch.len());
        served.steps += 1;

        for (mut request, token) in std::mem::take(&mut running).into_iter().zip(likeliest) {
            request.read += request.next_tokens().len();
            let answer = &mut served.answers[request.index];
            if request.read == request.text.len() {
                request.text.push(token);
                answer.push(token);
            }
            if answer.len() == tokens
                || answer.last().is_some_and(|&last| ends_text(&model.config, last))
            {
                cache.free(request.sequence)?;
            } else {
                running.push(request);
            }
        }
    }
    Ok(served)
}
