//! Matrix products: walks tiles so that a block of `left` stays in the L2 cache while `right` streams past.

use std::ops::Range;

use rayon::prelude::*;

use super::int8::{self, Scale};
use super::pack::{Left, PANEL, Pair, Right};
use super::rows::Rows;
use super::tile::{self, Operands, Tile};

const BLOCK_BYTES: usize = 400 << 10;
/// Multiply-adds worth handing to another thread. A row counts as at least 8, since few rows wait on memory.
const TASK_WORK: usize = 2 << 20;

/// Calls `sink(first row, first column, results)` for each tile of `rows` and `panels`. `soon` gets the tile's rows and
/// first column before they are computed. Both must be `#[inline(always)]`.
///
/// `right` may be deeper than `left`: the rest is not read.
#[inline(always)]
fn tiles(
    left: &Left,
    rows: Range<usize>,
    right: &Right,
    panels: Range<usize>,
    soon: impl Fn(Range<usize>, usize),
    mut sink: impl FnMut(usize, usize, &mut [[f32; PANEL]]),
) {
    let (kernel, height) = (left.kernel, left.kernel.tile_rows());
    let ahead_step = size_of::<Pair>().div_ceil(rows.len().div_ceil(height));
    let mut out = Tile([[0.0; PANEL]; PANEL]);
    kernel.vectorized(
        #[inline(always)]
        || {
            for index in panels {
                let (panel, stride, steps) = (right.panel(index), left.stride, right.steps.get(index).copied());
                // The tiles of one panel share the fetching of the next.
                let mut ahead = panel.as_ptr_range().end.cast::<u8>();
                let right = &panel[..left.pairs()];
                for first in rows.clone().step_by(height) {
                    let count = height.min(rows.end - first);
                    let operands = Operands { left: left.words_from(first), stride, right, ahead, ahead_step };
                    ahead = ahead.wrapping_add(ahead_step * right.len());
                    soon(first..first + count, index * PANEL);
                    if let Some(steps) = &steps {
                        let offset = int8::multiply(kernel, count, operands, &mut out);
                        for (sums, &scale) in out.0.iter_mut().zip(&left.scales[first..first + count]) {
                            // Left to itself, the compiler makes vectors across the rows, which is four times as slow.
                            let sums = std::hint::black_box(sums);
                            *sums = scaled(sums, scale, offset, steps);
                        }
                    } else {
                        tile::multiply(kernel, count, operands, &mut out);
                    }
                    sink(first, index * PANEL, &mut out.0[..count]);
                }
            }
        },
    );
}

/// The floats that one row's integer `sums` stand for.
#[inline(always)]
fn scaled(sums: &[f32; PANEL], row: Scale, offset: bool, steps: &[f32; PANEL]) -> [f32; PANEL] {
    let (excess, mut results) = (if offset { row.excess } else { 0 }, [0.0; PANEL]);
    for lane in 0..PANEL {
        results[lane] = (sums[lane].to_bits() as i32 - excess) as f32 * row.step * steps[lane];
    }
    results
}

/// On this thread, adds the first `columns` columns of `left · right` to `out`, whose rows are `stride` apart.
pub fn accumulate(left: &Left, right: &Right, columns: usize, out: &mut [f32], stride: usize) {
    tiles(
        left,
        0..left.rows,
        right,
        0..columns.div_ceil(PANEL),
        |_, _| (),
        #[inline(always)]
        |row, first, tile| {
            for (row, results) in (row..).zip(tile) {
                let out = &mut out[row * stride + first..][..PANEL.min(columns - first)];
                match <&mut [f32; PANEL]>::try_from(&mut *out) {
                    Ok(whole) => *whole = sum(*whole, results),
                    Err(_) => out.iter_mut().zip(results).for_each(|(out, result)| *out += *result),
                }
            }
        },
    );
}

#[inline(always)]
fn sum(mut a: [f32; PANEL], b: &[f32; PANEL]) -> [f32; PANEL] {
    for lane in 0..PANEL {
        a[lane] += b[lane];
    }
    a
}

/// A matrix that tasks write in parts that do not overlap.
struct Shared(*mut f32);

// SAFETY: `multiply` gives each task its own rows and columns.
unsafe impl Sync for Shared {}

/// `left · right + bias + add`, on all threads. `bias` is by panel, or empty.
pub fn multiply(left: &Left, right: &Right, bias: &[[f32; PANEL]], add: Option<Rows>) -> Vec<f32> {
    let (rows, columns, height) = (left.rows, right.columns(), left.kernel.tile_rows());
    let blocks = (rows * left.stride * size_of::<u32>()).div_ceil(BLOCK_BYTES);
    let panels = columns.div_ceil(PANEL);
    // A narrow product has few panels to share out, so its rows are shared out instead.
    let blocks = blocks.max(rayon::current_num_threads().div_ceil(panels));
    let block_rows = rows.div_ceil(blocks).next_multiple_of(height);
    let task_panels = TASK_WORK.div_ceil(block_rows.min(rows.max(8)) * 2 * left.pairs() * PANEL);
    let tasks_a_block = panels.div_ceil(task_panels);

    let mut out = super::rows::room::<f32>(rows * columns);
    let shared = &Shared(out.as_mut_ptr());
    (0..rows.div_ceil(block_rows) * tasks_a_block).into_par_iter().with_max_len(4).for_each(|task| {
        let (first_row, first_panel) = (task / tasks_a_block * block_rows, task % tasks_a_block * task_panels);
        tiles(
            left,
            first_row..rows.min(first_row + block_rows),
            right,
            first_panel..panels.min(first_panel + task_panels),
            // The processor does not foresee a walk down the rows.
            #[inline(always)]
            |rows, first| {
                let (to, add) = (shared.0.wrapping_add(first), add);
                for row in rows {
                    for column in [0, PANEL / 2] {
                        tile::prefetch(to.wrapping_add(row * columns + column));
                        add.inspect(|add| add.prefetch(row, first + column));
                    }
                }
            },
            #[inline(always)]
            |row, first, tile| {
                let (width, mut to) = (PANEL.min(columns - first), shared.0.wrapping_add(row * columns + first));
                let (bias, add) = (bias.get(first / PANEL).copied().unwrap_or([0.0; PANEL]), add);
                for (row, results) in (row..).zip(tile) {
                    let add = add.map(|add| &add.row(row)[first..first + width]);
                    if width == PANEL {
                        let total = sum(*results, &bias);
                        let total = add.and_then(<[f32]>::first_chunk).map_or(total, |add| sum(total, add));
                        // SAFETY: these 32 columns of this row lie within `out` and belong to this task alone.
                        unsafe { to.cast::<[f32; PANEL]>().write(total) };
                    } else {
                        for lane in 0..width {
                            // SAFETY: as above, for the last `width` columns of the row.
                            unsafe {
                                to.add(lane).write(results[lane] + bias[lane] + add.map_or(0.0, |add| add[lane]))
                            };
                        }
                    }
                    to = to.wrapping_add(columns);
                }
            },
        );
    });
    // SAFETY: the tasks cover every row and column, and each wrote all of its own.
    unsafe { out.set_len(rows * columns) };
    out
}
