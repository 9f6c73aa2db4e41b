//! Running the requests of a bundle. It may hold hundreds, so a turn can end amid it.

use hedgerow_machine::{Context, RequestSummary, Response, StateMachine};

use crate::protocol::{BUNDLE_REQUESTS_MAX, BundleReply, packing};
use crate::work::{Bundle, BundleOutcome, UnbuiltReply};

/// A bundle that has begun.
pub(super) struct BundleInProgress {
    bundle: Bundle,
    /// How many of its requests have run, and where the next starts.
    done: u32,
    offset: usize,
    replies: Vec<u8>,
    slow: Vec<UnbuiltReply>,
}

impl BundleInProgress {
    pub(super) fn new(bundle: Bundle) -> Self {
        Self { bundle, done: 0, offset: 0, replies: Vec::new(), slow: Vec::new() }
    }

    /// Runs the next request. Returns whether any is left after that.
    pub(super) fn run_next(
        &mut self,
        machine: &mut dyn StateMachine,
        context: &mut Context,
    ) -> bool {
        let mut rest = &self.bundle.requests[self.offset..];
        let Some((is_query, request)) = packing::take(&mut rest) else { return false };
        context.set_wants_reply(true);
        context.set_trusted(self.bundle.is_trusted);
        let response = match is_query {
            true => machine.begin_query(request, context.now()),
            false => machine.begin_command(request, context),
        };
        match response {
            Response::Ready(reply) => BundleReply::Ready(&reply).push_to(&mut self.replies),
            Response::Slow(_) if self.slow.len() == BUNDLE_REQUESTS_MAX => {
                BundleReply::LeftOut.push_to(&mut self.replies)
            }
            Response::Slow(reply) => {
                let summary = RequestSummary::clone(&reply.handle().summary);
                BundleReply::Slow(summary).push_to(&mut self.replies);
                self.slow.push(UnbuiltReply { index: self.done, reply });
            }
        }
        self.done += 1;
        self.offset = self.bundle.requests.len() - rest.len();
        !rest.is_empty()
    }

    pub(super) fn finish(self) -> BundleOutcome {
        BundleOutcome { id: self.bundle.id, replies: self.replies.into(), slow: self.slow }
    }
}
