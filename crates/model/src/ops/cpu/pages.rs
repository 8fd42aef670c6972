//! The KV cache, in pages. They are made as a sequence grows, and a copy shares them until it writes to one.

use std::sync::Arc;

use super::Kernel;
use super::pack::{PANEL, Right};
use super::rows::Rows;

pub const PAGE_TOKENS: usize = 256;

/// Keys and values, in the layout that the products read.
#[derive(Clone)]
pub struct Page {
    /// `[size, tokens]`
    pub keys: Right,
    /// `[tokens, size]`
    pub values: Right,
}

/// The pages of one key head.
#[derive(Clone)]
pub struct HeadCache {
    pub pages: Vec<Arc<Page>>,
    page_tokens: usize,
}

impl HeadCache {
    pub fn new(page_tokens: usize) -> Self {
        Self { pages: Vec::new(), page_tokens: page_tokens.next_multiple_of(PANEL) }
    }

    /// Adds the tokens that follow the `past` ones.
    pub fn store(&mut self, kernel: Kernel, past: usize, keys: Rows, values: Rows) {
        let (size, tokens, mut done) = (keys.width, self.page_tokens, 0);
        while done < keys.count {
            let (index, at) = ((past + done) / tokens, (past + done) % tokens);
            if index == self.pages.len() {
                self.pages
                    .push(Arc::new(Page { keys: Right::zeros(size, tokens), values: Right::zeros(tokens, size) }));
            }
            let (page, rows) = (Arc::make_mut(&mut self.pages[index]), done..keys.count.min(done + tokens - at));
            page.keys.set_columns(at, keys.rows(rows.clone()));
            page.values.set_rows(kernel, at, values.rows(rows.clone()));
            done = rows.end;
        }
    }
}
