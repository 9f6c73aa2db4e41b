//! Commands that are too large for the log, such as a SET of 512 MiB.
//!
//! Only an outline of such a command is logged, which reserves its keys. The worker gets the whole of it from the
//! connection's [outlet](crate::outlet), and its changes enter the log in pieces like any others.

use std::sync::Arc;

use super::{Hold, State};
use crate::commands::{Command, Handler};
use crate::error::{CommandError, Outcome};
use crate::item::{self, Words};

/// An outline has the keys, and those of the first words that are short. They say where the keys are.
const KEPT_WORDS: usize = 16;
const KEPT_WORD_BYTES_MAX: usize = 64;

const TOO_LARGE: CommandError = CommandError::new(
    "ERR only a command that writes to keys can be larger than 64 MiB, and not inside MULTI, nor by its keys",
);

fn outline(words: &[&[u8]]) -> Vec<u8> {
    let keys = Command::resolve(words).map(|command| command.keys.among(words)).unwrap_or_default();
    let mut starts = Vec::from_iter(keys.iter().map(|key| key.as_ptr()));
    starts.sort_unstable();
    let is_kept = |at: usize, word: &[u8]| {
        (at < KEPT_WORDS && word.len() <= KEPT_WORD_BYTES_MAX)
            || starts.binary_search(&word.as_ptr()).is_ok()
    };
    let kept = Words::from_iter(
        words.iter().enumerate().map(|(at, &word)| if is_kept(at, word) { word } else { &[] }),
    );
    item::encode(&kept)
}

impl State {
    /// Takes such a command that has just been read. All checks are made on its outline.
    pub(super) fn on_upload(&mut self, item: Vec<u8>) {
        let outline = outline(&item::split(&item).next().unwrap_or_default());
        self.upload = Some(Arc::new(item));
        self.on_new_command(&outline);
        self.drop_refused_upload();
    }

    pub(super) fn drop_refused_upload(&mut self) {
        self.upload.take_if(|_| self.hold.is_none());
    }

    /// Refuses a command that cannot be so large.
    pub(super) fn admit_upload(&self, command: &Command, outline: &[u8]) -> Outcome {
        let is_plain_write = matches!(command.handler, Handler::Write(_)) && !command.is_blocking;
        let is_fit = is_plain_write
            && self.queue.is_none()
            && self.client.server.item_limit().logs(outline.len());
        is_fit.then_some(()).ok_or(TOO_LARGE)
    }

    pub(super) fn send_upload(&mut self, command: &Command, outline: &[u8]) {
        self.pipeline.outlet.set_upload(self.upload.clone());
        self.pipeline.push_alone(self.client.caller(), &item::encode(&[b"UPLOAD", outline]), true);
        self.pipeline.observer.count_own(command, None);
        self.hold = Some(Hold::Upload);
    }

    pub(super) fn end_upload(&mut self) {
        self.pipeline.outlet.set_upload(None);
        self.upload = None;
    }
}
