//! Views of row-major matrices, and new matrices filled in parallel.

use std::ops::Range;

use rayon::prelude::*;

use super::Kernel;

/// About this many elements are worth handing to another thread.
pub const TASK_ELEMENTS: usize = 16_384;

#[derive(Clone, Copy)]
pub struct Rows<'a, T = f32> {
    data: &'a [T],
    stride: usize,
    pub count: usize,
    pub width: usize,
}

impl<'a, T> Rows<'a, T> {
    pub fn new(data: &'a [T], width: usize) -> Self {
        Self { data, stride: width, count: data.len() / width, width }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [T] {
        &self.data[index * self.stride..][..self.width]
    }

    /// As [`Self::row`], and starts to fetch a later row. The processor does not foresee a walk down a narrow band.
    #[inline(always)]
    pub fn row_of_band(&self, index: usize) -> &'a [T] {
        for column in (0..self.width.min(64)).step_by(16) {
            self.prefetch(index + 12, column);
        }
        self.row(index)
    }

    #[inline(always)]
    pub fn prefetch(&self, row: usize, column: usize) {
        super::tile::prefetch(self.data.as_ptr().wrapping_add(row * self.stride + column));
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { data: &self.data[rows.start * self.stride..], count: rows.len(), ..*self }
    }

    pub fn columns(&self, first: usize, width: usize) -> Self {
        Self { data: &self.data[first..], width, ..*self }
    }
}

/// A new matrix, each row of which `fill` writes over zeros. `fill` must be `#[inline(always)]`.
pub fn map(kernel: Kernel, count: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let rows_a_task = TASK_ELEMENTS.div_ceil(width);
    chunked(count * width, rows_a_task * width, |task, chunk: &mut [f32]| {
        kernel.vectorized(
            #[inline(always)]
            || {
                for (offset, row) in chunk.chunks_exact_mut(width).enumerate() {
                    fill(task * rows_a_task + offset, row);
                }
            },
        );
    })
}

/// An empty vector with room for `len`. If memory runs out it panics, which fails one pass and not the process.
pub fn room<T>(len: usize) -> Vec<T> {
    let mut data = Vec::new();
    data.try_reserve_exact(len).expect("there is memory for the pass");
    data
}

/// A new vector. Each chunk is zeroed by the thread that fills it, so memory is crossed once.
pub fn chunked<T: bytemuck::Pod + Send>(len: usize, chunk: usize, fill: impl Fn(usize, &mut [T]) + Sync) -> Vec<T> {
    let mut data = room::<T>(len);
    data.spare_capacity_mut()[..len].par_chunks_mut(chunk).enumerate().for_each(|(index, chunk)| {
        // SAFETY: the chunk is overwritten with zeros, which are a valid `Pod`, before it is seen as initialised.
        let chunk = unsafe {
            chunk.as_mut_ptr().write_bytes(0, chunk.len());
            chunk.assume_init_mut()
        };
        fill(index, chunk);
    });
    // SAFETY: the chunks cover `len` elements, and each was initialised above.
    unsafe { data.set_len(len) };
    data
}
