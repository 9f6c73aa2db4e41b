//! The hash chain over one lane's batches, where its origin may lie.
//!
//! An origin can give its peers different batches under one number, but only one chain is ever
//! certified. So a batch runs only once its chain has met a certificate's digest, and a member that
//! was given others replaces them.

use std::collections::{BTreeMap, VecDeque};

use hedgerow_consensus::{Digest, Height};

/// A fetch aims at the last certificate within this many batches.
const STRIDE: Height = 256;

/// Certificates beyond this many are kept only if they are decided.
const ANNOUNCED_MAX: usize = 64;

/// One batch's place in the chain.
#[derive(Clone, Copy, Debug)]
struct Link {
    content: Digest,
    /// The digest of this batch and all before it.
    digest: Digest,
}

pub(super) fn extend(digest: Digest, content: &Digest) -> Digest {
    blake3::keyed_hash(&digest, content).into()
}

/// The digests of one lane's batches, and how far certificates have confirmed them.
#[derive(Debug, Default)]
pub(super) struct Chain {
    /// The height just below the first of `links`.
    floor: Height,
    floor_digest: Digest,
    links: VecDeque<Link>,
    /// Up to here, the batches are the certified ones.
    proven: Height,
    /// The certified digests beyond that.
    ahead: BTreeMap<Height, Digest>,
}

impl Chain {
    pub(super) fn proven(&self) -> Height {
        self.proven
    }

    fn link(&self, height: Height) -> Option<&Link> {
        self.links.get(usize::try_from(height.checked_sub(self.floor + 1)?).ok()?)
    }

    pub(super) fn digest_at(&self, height: Height) -> Option<Digest> {
        (height == self.floor)
            .then_some(self.floor_digest)
            .or(self.link(height).map(|it| it.digest))
    }

    pub(super) fn content_at(&self, height: Height) -> Option<Digest> {
        self.link(height).map(|link| link.content)
    }

    pub(super) fn push(&mut self, content: Digest) {
        let digest = extend(self.links.back().map_or(self.floor_digest, |it| it.digest), &content);
        self.links.push_back(Link { content, digest });
        self.settle();
    }

    pub(super) fn certify(&mut self, height: Height, digest: Digest, is_decided: bool) {
        if height > self.proven && (is_decided || self.ahead.len() < ANNOUNCED_MAX) {
            self.ahead.insert(height, digest);
            self.settle();
        }
    }

    fn settle(&mut self) {
        while let Some((&height, &digest)) = self.ahead.first_key_value()
            && (height <= self.proven || self.digest_at(height) == Some(digest))
        {
            self.ahead.pop_first();
            self.proven = self.proven.max(height);
        }
    }

    pub(super) fn certified_at(&self, height: Height) -> Option<Digest> {
        self.ahead.get(&height).copied()
    }

    /// The certified height to fetch up to, if any is not met.
    pub(super) fn goal(&self) -> Option<Height> {
        let near = self.ahead.range(..=self.proven + STRIDE).next_back();
        near.or(self.ahead.first_key_value()).map(|(&height, _)| height)
    }

    pub(super) fn truncate(&mut self, height: Height) {
        self.links.truncate((height - self.floor) as usize);
    }

    pub(super) fn trim(&mut self, height: Height) {
        while let Some(link) = self.links.pop_front_if(|_| self.floor < height) {
            self.floor += 1;
            self.floor_digest = link.digest;
        }
    }

    /// Any link beyond `height` must follow from `digest`.
    pub(super) fn skip_to(&mut self, height: Height, digest: Digest) {
        self.trim(height);
        self.floor = height;
        self.floor_digest = digest;
        self.proven = self.proven.max(height);
        self.settle();
    }
}
