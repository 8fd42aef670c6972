//! Decides whether a request gets in: a place, room for its bytes, and a body that arrives in time.

use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::config::Capacity;
use crate::failure::{Code, Failure};

/// How long the rest of a refused body is read for.
const DISCARD: Duration = Duration::from_secs(2);

pub struct Admission {
    capacity: Capacity,
    places: Semaphore,
    bytes: Semaphore,
}

/// A request's share of the server, until it is dropped.
pub struct Place<'a> {
    _place: SemaphorePermit<'a>,
    bytes: SemaphorePermit<'a>,
}

fn full(limit: &str, most: usize) -> Failure {
    Failure::new(Code::Overloaded, format!("{limit} is {most}, and all are in use"))
}

impl Admission {
    pub fn new(capacity: Capacity) -> Self {
        let places = Semaphore::new(capacity.max_concurrent_requests as usize);
        Self { capacity, places, bytes: Semaphore::new(capacity.concurrent_bytes().min(Semaphore::MAX_PERMITS)) }
    }

    pub fn in_progress(&self) -> usize {
        self.capacity.max_concurrent_requests as usize - self.places.available_permits()
    }

    /// Takes a place if the caller is `allowed`, and only then keeps any of the body.
    pub async fn enter(&self, allowed: Result<(), Failure>, body: Body) -> Result<(Place<'_>, Vec<u8>), Failure> {
        let (mut chunks, most) = (body.into_data_stream(), self.capacity.body_timeout);
        let entered = timeout(most, self.read(allowed, &mut chunks)).await;
        let late = |_| Failure::new(Code::Timeout, format!("the body did not arrive within {most:?}"));
        let entered = entered.map_err(late)?;
        if entered.is_err() {
            // A client that is still writing would get a reset in place of the refusal.
            timeout(DISCARD, chunks.try_for_each(async |_| Ok(()))).await.ok();
        }
        entered
    }

    async fn read(
        &self,
        allowed: Result<(), Failure>,
        chunks: &mut BodyDataStream,
    ) -> Result<(Place<'_>, Vec<u8>), Failure> {
        allowed?;
        let Capacity { max_concurrent_requests, max_body_bytes, .. } = self.capacity;
        let room = |bytes: usize| {
            self.bytes
                .try_acquire_many(bytes as u32)
                .map_err(|_| full("max_concurrent_bytes", self.capacity.concurrent_bytes()))
        };
        let place =
            self.places.try_acquire().map_err(|_| full("max_concurrent_requests", max_concurrent_requests as usize));
        let (mut place, mut body) = (Place { _place: place?, bytes: room(0)? }, Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|cause| Failure::new(Code::MalformedRequest, format!("the body broke off: {cause}")))?;
            if body.len() + chunk.len() > max_body_bytes {
                return Err(Failure::new(Code::TooLarge, format!("the body is past body_bytes, {max_body_bytes}")));
            }
            place.bytes.merge(room(chunk.len())?);
            body.extend_from_slice(&chunk);
        }
        Ok((place, body))
    }
}
