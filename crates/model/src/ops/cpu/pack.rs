//! The two operands of a product `left · right`, laid out for the tile kernels.
//!
//! Every kernel reads the same layout of `right`, in which a weight takes two bytes, or one if it is quantized.

use half::bf16;
use rayon::prelude::*;

use super::Kernel;
use super::int8::{BLOCK, Scale, WEIGHT_OFFSET, quantize};
use super::math::to_bf16;
use super::rows::{Rows, TASK_ELEMENTS, chunked};

/// The columns in a panel of `right`. Depth, and the rows of `left`, are padded with zeros to a multiple of it too.
pub const PANEL: usize = 32;

/// Two successive depths of a panel: for each column, the even depth's bf16 in the low half and the odd in the high.
/// Quantized, each word has four depths.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Pair(pub [u32; PANEL]);

/// A cache line of `left`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u32; Line::WORDS]);

impl Line {
    const WORDS: usize = 16;
}

/// How many [`Pair`]s hold `depth`.
fn pairs(depth: usize) -> usize {
    depth.next_multiple_of(PANEL) / 2
}

/// The same, quantized.
fn quads(depth: usize) -> usize {
    depth.next_multiple_of(BLOCK) / 4
}

/// `[depth, columns]`, as panels of [`Pair`]s.
#[derive(Clone)]
pub struct Right {
    data: Vec<Pair>,
    depth: usize,
    columns: usize,
    /// Each column's [`Scale::step`], by panel, if it is quantized.
    pub steps: Vec<[f32; PANEL]>,
}

impl Right {
    pub fn zeros(depth: usize, columns: usize) -> Self {
        Self { data: bytemuck::zeroed_vec(columns.div_ceil(PANEL) * pairs(depth)), depth, columns, steps: Vec::new() }
    }

    fn by_panel(depth: usize, columns: usize, fill: impl Fn(usize, &mut [Pair]) + Sync) -> Self {
        let data = chunked(columns.div_ceil(PANEL) * pairs(depth), pairs(depth), |panel, out| fill(panel * PANEL, out));
        Self { data, depth, columns, steps: Vec::new() }
    }

    /// The transpose of a `[outputs, inputs]` weight, in 8 bits.
    pub fn quantized(kernel: Kernel, weight: Rows) -> Self {
        let left = Left::quantized(kernel, weight);
        let (len, offsets) = (left.pairs(), u32::from_ne_bytes([WEIGHT_OFFSET; 4]));
        let data = chunked(weight.count.div_ceil(PANEL) * len, len, |index, panel: &mut [Pair]| {
            for (lane, row) in (index * PANEL..weight.count).take(PANEL).enumerate() {
                panel.iter_mut().zip(left.words_from(row)).for_each(|(pair, word)| pair.0[lane] = word ^ offsets);
            }
        });
        let steps = |scales: &[Scale]| std::array::from_fn(|lane| scales.get(lane).map_or(0.0, |scale| scale.step));
        Self { data, depth: weight.width, columns: weight.count, steps: left.scales.chunks(PANEL).map(steps).collect() }
    }

    /// The transpose of a `[outputs, inputs]` weight.
    pub fn from_weight(weight: Rows<bf16>) -> Self {
        Self::by_panel(weight.width, weight.count, |first, panel| {
            for lane in 0..PANEL.min(weight.count - first) {
                put_column(panel, lane, weight.row(first + lane), bf16::to_bits);
            }
        })
    }

    pub fn new(kernel: Kernel, matrix: Rows) -> Self {
        let mut packed = Self::zeros(matrix.count, matrix.width);
        packed.set_rows(kernel, 0, matrix);
        packed
    }

    pub fn in_parallel(kernel: Kernel, matrix: Rows) -> Self {
        Self::by_panel(matrix.count, matrix.width, |first, panel| {
            put_rows(kernel, panel, 0, matrix.columns(first, PANEL.min(matrix.width - first)));
        })
    }

    pub fn transposing(matrix: Rows) -> Self {
        let mut packed = Self::zeros(matrix.width, matrix.count);
        packed.set_columns(0, matrix);
        packed
    }

    pub fn transposed(&self) -> Self {
        Self::by_panel(self.columns, self.depth, |first, panel| {
            // A source panel's 32 columns are 16 pairs here, and its 32 depths from `first` are this panel's columns.
            for (source, block) in panel.chunks_mut(PANEL / 2).enumerate() {
                for (index, pair) in self.panel(source)[first / 2..][..PANEL / 2].iter().enumerate() {
                    for (out, &[even, odd]) in block.iter_mut().zip(pair.0.as_chunks().0) {
                        out.0[2 * index] = (even & 0xffff) | (odd << 16);
                        out.0[2 * index + 1] = (even >> 16) | (odd & 0xffff_0000);
                    }
                }
            }
        })
    }

    /// Writes the rows of `matrix` at the depths from `first`, which still hold zeros.
    pub fn set_rows(&mut self, kernel: Kernel, first: usize, matrix: Rows) {
        for (index, panel) in self.data.chunks_mut(pairs(self.depth)).enumerate() {
            put_rows(kernel, panel, first, matrix.columns(index * PANEL, PANEL.min(self.columns - index * PANEL)));
        }
    }

    /// Writes the rows of `matrix` as the columns from `first`.
    pub fn set_columns(&mut self, first: usize, matrix: Rows) {
        for (row, column) in (first..first + matrix.count).enumerate() {
            let panel = &mut self.data[column / PANEL * pairs(self.depth)..];
            put_column(panel, column % PANEL, matrix.row_of_band(row), to_bf16);
        }
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[Pair] {
        let len = if self.steps.is_empty() { pairs(self.depth) } else { quads(self.depth) };
        &self.data[index * len..][..len]
    }
}

fn put_column<T: Copy>(panel: &mut [Pair], lane: usize, values: &[T], bits: impl Fn(T) -> u16) {
    let (whole, rest) = values.as_chunks();
    for (pair, &[even, odd]) in panel.iter_mut().zip(whole) {
        pair.0[lane] = u32::from(bits(even)) | u32::from(bits(odd)) << 16;
    }
    if let [last] = *rest {
        panel[whole.len()].0[lane] = bits(last).into();
    }
}

fn put_rows(kernel: Kernel, panel: &mut [Pair], first: usize, matrix: Rows) {
    kernel.vectorized(
        #[inline(always)]
        || {
            for (row, depth) in (first..first + matrix.count).enumerate() {
                let (words, shift) = (&mut panel[depth / 2].0, depth % 2 * 16);
                // The same loop twice: with a length known when compiling, it is two vector steps.
                match <&[f32; PANEL]>::try_from(matrix.row_of_band(row)) {
                    Ok(whole) => put_row(words, whole, shift),
                    Err(_) => put_row(words, matrix.row(row), shift),
                }
            }
        },
    );
}

#[inline(always)]
fn put_row(words: &mut [u32; PANEL], values: &[f32], shift: usize) {
    for (word, &value) in words.iter_mut().zip(values) {
        *word |= u32::from(to_bf16(value)) << shift;
    }
}

/// `[rows, depth]`, row after row, in the type that its kernel multiplies.
pub struct Left {
    data: Vec<Line>,
    pub kernel: Kernel,
    pub rows: usize,
    pub depth: usize,
    /// Words from one row to the next.
    pub stride: usize,
    /// One for each row, if it is quantized.
    pub scales: Vec<Scale>,
}

impl Left {
    pub fn new(kernel: Kernel, matrix: Rows) -> Self {
        let stride = Self::stride(kernel, matrix.width);
        let mut data = bytemuck::zeroed_vec(Self::lines(kernel, matrix.count, stride));
        convert(kernel, matrix, &mut data, stride);
        Self { data, kernel, rows: matrix.count, depth: matrix.width, stride, scales: Vec::new() }
    }

    pub fn in_parallel(kernel: Kernel, matrix: Rows) -> Self {
        let (stride, rows_a_task) = (Self::stride(kernel, matrix.width), TASK_ELEMENTS.div_ceil(matrix.width));
        let data =
            chunked(Self::lines(kernel, matrix.count, stride), rows_a_task * stride / Line::WORDS, |task, out| {
                let first = task * rows_a_task;
                if first < matrix.count {
                    convert(kernel, matrix.rows(first..matrix.count.min(first + rows_a_task)), out, stride);
                }
            });
        Self { data, kernel, rows: matrix.count, depth: matrix.width, stride, scales: Vec::new() }
    }

    pub fn quantized(kernel: Kernel, matrix: Rows) -> Self {
        let (stride, rows_a_task) = (odd_lines(quads(matrix.width)), TASK_ELEMENTS.div_ceil(matrix.width));
        let mut data: Vec<Line> = bytemuck::zeroed_vec(Self::lines(kernel, matrix.count, stride));
        let mut scales = vec![Scale::default(); matrix.count];
        let tasks = data.par_chunks_mut(rows_a_task * stride / Line::WORDS).zip(scales.par_chunks_mut(rows_a_task));
        tasks.enumerate().for_each(|(task, (lines, scales))| {
            let mut turned = vec![[0.0; BLOCK]; matrix.width.div_ceil(BLOCK)];
            kernel.vectorized(
                #[inline(always)]
                || {
                    for (row, (out, scale)) in lines.chunks_mut(stride / Line::WORDS).zip(scales).enumerate() {
                        let row = matrix.row(task * rows_a_task + row);
                        *scale = quantize(kernel, row, &mut turned, bytemuck::cast_slice_mut(out));
                    }
                },
            );
        });
        Self { data, kernel, rows: matrix.count, depth: matrix.width, stride, scales }
    }

    /// How many [`Pair`]s of `right` a row meets.
    pub fn pairs(&self) -> usize {
        if self.scales.is_empty() { pairs(self.depth) } else { quads(self.depth) }
    }

    pub fn transposing(kernel: Kernel, matrix: Rows) -> Self {
        let mut transposed = vec![0.0; matrix.count * matrix.width];
        for row in 0..matrix.count {
            for (column, &value) in matrix.row(row).iter().enumerate() {
                transposed[column * matrix.count + row] = value;
            }
        }
        Self::new(kernel, Rows::new(&transposed, matrix.count))
    }

    /// The words from the start of `row` on. Whole tiles of rows are always there.
    #[inline(always)]
    pub fn words_from(&self, row: usize) -> &[u32] {
        &bytemuck::cast_slice(&self.data)[row * self.stride..]
    }

    fn lines(kernel: Kernel, rows: usize, stride: usize) -> usize {
        rows.next_multiple_of(kernel.tile_rows()) * stride / Line::WORDS
    }

    fn stride(kernel: Kernel, depth: usize) -> usize {
        odd_lines(if kernel.multiplies_bf16() { pairs(depth) } else { 2 * pairs(depth) })
    }
}

/// An odd number of lines from row to row spreads a tile's rows over the cache's sets.
fn odd_lines(words: usize) -> usize {
    ((words / Line::WORDS) | 1) * Line::WORDS
}

fn convert(kernel: Kernel, matrix: Rows, out: &mut [Line], stride: usize) {
    kernel.vectorized(
        #[inline(always)]
        || {
            for (row, out) in out.chunks_mut(stride / Line::WORDS).take(matrix.count).enumerate() {
                if kernel.multiplies_bf16() {
                    for (out, &value) in bytemuck::cast_slice_mut::<_, u16>(out).iter_mut().zip(matrix.row_of_band(row))
                    {
                        *out = to_bf16(value);
                    }
                } else {
                    bytemuck::cast_slice_mut(out)[..matrix.width].copy_from_slice(matrix.row(row));
                }
            }
        },
    );
}
