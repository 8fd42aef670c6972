//! Causal attention over packed sequences, a block of queries at a time, so that scores never leave the cache.

use rayon::prelude::*;

use super::Kernel;
use super::gemm::accumulate;
use super::math::{dot, softmax};
use super::pack::{Left, PANEL, Right};
use super::rows::{Rows, map};
use crate::ops::Heads;

const FORWARD_BLOCK: usize = 32;
const BACKWARD_BLOCK: usize = 64;

/// One key head's keys and values, kept in the layout that the products read.
#[derive(Clone)]
pub struct HeadCache {
    /// `[size, tokens]`
    keys: Right,
    /// `[tokens, size]`
    values: Right,
}

impl HeadCache {
    pub fn for_layer(heads: Heads, capacity: usize) -> Vec<Self> {
        let head = |_| Self { keys: Right::zeros(heads.size, capacity), values: Right::zeros(capacity, heads.size) };
        (0..heads.keys).map(head).collect()
    }
}

pub struct Sequence<'a> {
    pub len: usize,
    pub past: usize,
    pub cache: &'a mut Vec<HeadCache>,
}

fn head(matrix: Rows<'_>, heads: Heads, index: usize) -> Rows<'_> {
    matrix.columns(index * heads.size, heads.size)
}

fn keys_and_values(qkv: Rows<'_>, heads: Heads, index: usize) -> (Rows<'_>, Rows<'_>) {
    (head(qkv, heads, heads.queries + index), head(qkv, heads, heads.queries + heads.keys + index))
}

/// The first `width` columns of `left · right`.
fn product(left: &Left, right: &Right, width: usize) -> Vec<f32> {
    let mut out = bytemuck::zeroed_vec(left.rows * width);
    accumulate(left, right, width, &mut out, width);
    out
}

/// The attention weights of queries that follow `past` tokens, and the width of their rows.
fn weights(kernel: Kernel, queries: Rows, keys: &Right, past: usize, heads: Heads) -> (Vec<f32>, usize) {
    let width = (past + queries.count).next_multiple_of(PANEL);
    let mut scores = product(&Left::new(kernel, queries), keys, width);
    kernel.vectorized(
        #[inline(always)]
        || {
            for (offset, row) in scores.chunks_exact_mut(width).enumerate() {
                softmax(row, past + offset + 1, heads.scale());
            }
        },
    );
    (scores, width)
}

pub fn forward(kernel: Kernel, qkv: Rows, heads: Heads, sequences: &mut [Sequence]) -> Vec<f32> {
    let (mut stores, mut start) = (Vec::new(), 0);
    for Sequence { len, past, cache } in sequences.iter_mut() {
        let own = qkv.rows(start..start + *len);
        stores.extend(
            cache.iter_mut().enumerate().map(|(index, cache)| (cache, *past, keys_and_values(own, heads, index))),
        );
        start += *len;
    }
    stores.into_par_iter().for_each(|(cache, past, (keys, values))| {
        cache.keys.set_columns(past, keys);
        cache.values.set_rows(kernel, past, values);
    });

    let stride = heads.queries * heads.size;
    let mut attended = bytemuck::zeroed_vec(qkv.count * stride);
    let (mut blocks, mut rest, mut start) = (Vec::new(), &mut attended[..], 0);
    for sequence in sequences.iter() {
        let own = rest.split_off_mut(..sequence.len * stride).expect("the sequences fill the batch");
        for (index, out) in own.chunks_mut(FORWARD_BLOCK * stride).enumerate() {
            let count = out.len() / stride;
            blocks.push((qkv.rows(start..start + count), &*sequence.cache, sequence.past + index * FORWARD_BLOCK, out));
            start += count;
        }
    }
    blocks.into_par_iter().with_max_len(1).for_each(|(qkv, cache, past, out)| {
        for index in 0..heads.queries {
            let HeadCache { keys, values } = &cache[index / heads.group()];
            let (weights, width) = weights(kernel, head(qkv, heads, index), keys, past, heads);
            let weights = Left::new(kernel, Rows::new(&weights, width));
            accumulate(&weights, values, heads.size, &mut out[index * heads.size..], stride);
        }
    });
    attended
}

/// The gradients of one key head and its query heads, over one sequence.
struct GroupGradient {
    /// `[tokens, group * size]`
    queries: Vec<f32>,
    /// `[size, tokens]`, as are the values.
    keys: Vec<f32>,
    values: Vec<f32>,
}

fn group_backward(kernel: Kernel, qkv: Rows, heads: Heads, index: usize, dy: Rows) -> GroupGradient {
    let (len, size, stride) = (qkv.count, heads.size, heads.group() * heads.size);
    let (keys, values) = keys_and_values(qkv, heads, index);
    let (keys_across, keys_down) = (Right::transposing(keys), Right::new(kernel, keys));
    let values_across = Right::transposing(values);
    let mut d =
        GroupGradient { queries: vec![0.0; len * stride], keys: vec![0.0; size * len], values: vec![0.0; size * len] };
    for member in 0..heads.group() {
        for first in (0..len).step_by(BACKWARD_BLOCK) {
            let end = len.min(first + BACKWARD_BLOCK);
            let [queries, dy] = [qkv, dy].map(|all| head(all.rows(first..end), heads, index * heads.group() + member));
            let (weights, width) = weights(kernel, queries, &keys_across, first, heads);
            let mut d_scores = product(&Left::new(kernel, dy), &values_across, width);
            kernel.vectorized(
                #[inline(always)]
                || {
                    for (d, weights) in d_scores.chunks_exact_mut(width).zip(weights.chunks_exact(width)) {
                        let (mean, scale) = (dot(d, weights), heads.scale());
                        for (d, weight) in d.iter_mut().zip(weights) {
                            *d = (*d - mean) * weight * scale;
                        }
                    }
                },
            );
            let (weights, d_scores) = (Rows::new(&weights, width), Rows::new(&d_scores, width));
            let d_queries = &mut d.queries[first * stride + member * size..];
            accumulate(&Left::new(kernel, d_scores), &keys_down, size, d_queries, stride);
            accumulate(&Left::transposing(kernel, queries), &Right::new(kernel, d_scores), end, &mut d.keys, len);
            accumulate(&Left::transposing(kernel, dy), &Right::new(kernel, weights), end, &mut d.values, len);
        }
    }
    d
}

pub fn backward(kernel: Kernel, qkv: Rows, heads: Heads, lengths: &[usize], dy: Rows) -> Vec<f32> {
    let (mut groups, mut tokens) = (Vec::new(), Vec::new());
    for &len in lengths {
        let rows = tokens.len()..tokens.len() + len;
        tokens.extend((0..len).map(|position| (groups.len(), position, len)));
        groups.extend((0..heads.keys).map(|index| (qkv.rows(rows.clone()), index, dy.rows(rows.clone()))));
    }
    let groups = groups.into_par_iter().with_max_len(1);
    let groups: Vec<_> = groups.map(|(qkv, index, dy)| group_backward(kernel, qkv, heads, index, dy)).collect();
    map(kernel, qkv.count, qkv.width, |token, out| {
        let ((first_group, position, len), stride) = (tokens[token], heads.group() * heads.size);
        let (d_queries, rest) = out.split_at_mut(heads.queries * heads.size);
        let (d_keys, d_values) = rest.split_at_mut(heads.keys * heads.size);
        for (index, group) in groups[first_group..][..heads.keys].iter().enumerate() {
            d_queries[index * stride..][..stride].copy_from_slice(&group.queries[position * stride..][..stride]);
            for channel in 0..heads.size {
                d_keys[index * heads.size + channel] = group.keys[channel * len + position];
                d_values[index * heads.size + channel] = group.values[channel * len + position];
            }
        }
    })
}
