//! Attention over packed sequences, a block of queries at a time, so that scores never leave the cache.

use rayon::prelude::*;

use super::Kernel;
use super::gemm::accumulate;
use super::math::{dot, softmax};
use super::pack::{Left, PANEL, Right};
use super::pages::HeadCache;
use super::rows::{Rows, map};
use crate::ops::Heads;

/// Queries that the backward scores at once: whole tiles for every kernel.
const BLOCK: usize = 96;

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

/// The attention weights of queries that each see their first `visible` keys, and the width of their rows.
fn weights<'a>(
    kernel: Kernel,
    queries: Rows,
    pages: impl IntoIterator<Item = &'a Right>,
    visible: impl Fn(usize) -> usize,
    heads: Heads,
) -> (Vec<f32>, usize) {
    let (left, width) = (Left::new(kernel, queries), visible(queries.count - 1).next_multiple_of(PANEL));
    let (mut scores, mut first) = (bytemuck::zeroed_vec(queries.count * width), 0);
    for keys in pages {
        let columns = keys.columns().next_multiple_of(PANEL).min(width - first);
        accumulate(&left, keys, columns, &mut scores[first..], width);
        first += columns;
    }
    kernel.vectorized(
        #[inline(always)]
        || softmax(&mut scores, width, visible, heads.scale()),
    );
    (scores, width)
}

/// Adds what each query attends to to its row of `out`.
fn attend(
    kernel: Kernel,
    queries: Rows,
    cache: &HeadCache,
    visible: impl Fn(usize) -> usize,
    heads: Heads,
    (out, stride): (&mut [f32], usize),
) {
    let (weights, width) = weights(kernel, queries, cache.pages.iter().map(|page| &page.keys), visible, heads);
    for (first, page) in (0..width).step_by(cache.pages[0].values.depth()).zip(&cache.pages) {
        let weights = Rows::new(&weights, width).columns(first, page.values.depth().min(width - first));
        accumulate(&Left::new(kernel, weights), &page.values, heads.size, out, stride);
    }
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
    stores.into_par_iter().for_each(|(cache, past, (keys, values))| cache.store(kernel, past, keys, values));

    let (stride, block) = (heads.queries * heads.size, 32usize.next_multiple_of(kernel.tile_rows()));
    let mut attended = bytemuck::zeroed_vec(qkv.count * stride);
    let (mut blocks, mut rest, mut start) = (Vec::new(), &mut attended[..], 0);
    for sequence in sequences.iter() {
        let own = rest.split_off_mut(..sequence.len * stride).expect("the sequences fill the batch");
        for (index, out) in own.chunks_mut(block * stride).enumerate() {
            let count = out.len() / stride;
            blocks.push((qkv.rows(start..start + count), sequence, sequence.past + index * block, out));
            start += count;
        }
    }
    blocks.into_par_iter().with_max_len(1).for_each(|(qkv, sequence, past, out)| {
        let visible = |query| if heads.causal { past + query + 1 } else { sequence.len };
        for (key_head, cache) in sequence.cache.iter().enumerate() {
            let group = key_head * heads.group()..(key_head + 1) * heads.group();
            if qkv.count == 1 {
                // One token's queries read their keys and values together.
                let (queries, out) =
                    (Rows::new(qkv.row(0), heads.size).rows(group.clone()), &mut out[group.start * heads.size..]);
                attend(kernel, queries, cache, |_| visible(0), heads, (out, heads.size));
                continue;
            }
            for index in group {
                attend(
                    kernel,
                    head(qkv, heads, index),
                    cache,
                    visible,
                    heads,
                    (&mut out[index * heads.size..], stride),
                );
            }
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
        for first in (0..len).step_by(BLOCK) {
            let end = len.min(first + BLOCK);
            let [queries, dy] = [qkv, dy].map(|all| head(all.rows(first..end), heads, index * heads.group() + member));
            let visible = |query| if heads.causal { first + query + 1 } else { len };
            let (weights, width) = weights(kernel, queries, [&keys_across], visible, heads);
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
            let end = if heads.causal { end } else { len };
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
