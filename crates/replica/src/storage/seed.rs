//! The first state of a cluster that is restored: from a copy of another's store, or from a machine that has been
//! filled outside any member.

use std::io::{Cursor, Read};
use std::sync::Arc;

use hedgerow_disk::{Directory, Log, LogOptions};
use hedgerow_machine::{Context, Environment, LogTime, Request, StateMachine, Version};
use hedgerow_store::Checkpointer;

use super::checkpoint::{manifest_of, open_store, restore};
use super::digest::Digester;
use crate::config::Limits;
use crate::error::Fault;
use crate::protocol::{Attestation, ControlState, Manifest, Membership, metadata_header};

/// An [`Offline`] machine is saved whenever its changes take more than this.
const UNSAVED_BYTES_MAX: usize = 128 << 20;

/// Writes a data directory that any founder of a new cluster can start from.
pub struct Seed {
    directory: Arc<dyn Directory>,
    store: Checkpointer,
}

impl Seed {
    /// `directory` must be empty, and `hash_key` that of the store that was copied.
    pub fn begin(directory: Arc<dyn Directory>, hash_key: [u8; 16]) -> Result<Self, Fault> {
        let mut store = open_store(&directory, hash_key)?;
        store.begin_import()?;
        Ok(Self { directory, store })
    }

    /// Takes the next chunk of an [`Export`](hedgerow_store::Export).
    pub fn add(&mut self, chunk: &[u8]) -> Result<(), Fault> {
        Ok(self.store.import(chunk).map(drop)?)
    }

    /// Whether the chunks make up the checkpoint that is attested. It reads all of it.
    pub fn matches(&self, attestation: &Attestation) -> bool {
        self.store.imported().is_some_and(|copy| Digester::confirms(copy, attestation.digest))
    }

    /// Puts `machine` into the state that the chunks make up.
    pub fn open<M: StateMachine>(mut self, machine: M) -> Result<Offline<M>, Fault> {
        self.store.install(1)?;
        Offline::of(self, machine)
    }

    /// Makes the chunks the seed's state.
    pub fn finish(mut self, salt: u32) -> Result<(), Fault> {
        self.store.install(1)?;
        self.seal(salt)
    }

    /// Forgets the old cluster's members and lanes. Its positions and its time go on, and no release
    /// that lacks its version can open the seed.
    fn seal(mut self, salt: u32) -> Result<(), Fault> {
        let snapshot = self.store.latest().clone();
        let mut metadata = snapshot.note();
        let header = first_header(&manifest_of(&snapshot, &mut metadata, Version::LATEST)?);
        self.store.save(&snapshot.freeze([]), &mut header.chain(metadata), 1)?;
        let options = LogOptions { segment_bytes: Limits::default().segment_bytes, salt };
        Log::open(self.directory, options, 1, |_, _| Ok(()))?;
        Ok(())
    }
}

/// The start of a seed's metadata.
fn first_header(old: &Manifest) -> Cursor<Vec<u8>> {
    let date_offset = old.control_state.date_offset;
    let version = old.control_state.membership.version.max(Version::V2);
    let membership = Membership { version, ..Membership::default() };
    Cursor::new(metadata_header(&Manifest {
        position: old.position,
        log_time: old.log_time,
        control_state: ControlState { membership, date_offset, ..ControlState::default() },
        ..Manifest::default()
    }))
}

/// A state machine on a store, with no log and no peers. Its time stands still.
pub struct Offline<M> {
    /// The machine.
    pub machine: M,
    seed: Seed,
    manifest: Manifest,
}

impl<M: StateMachine> Offline<M> {
    /// A blank `machine` at the time `now`. `directory` must be empty.
    pub fn blank(
        directory: Arc<dyn Directory>,
        hash_key: [u8; 16],
        machine: M,
        now: LogTime,
    ) -> Result<Self, Fault> {
        let mut offline =
            Self::of(Seed { store: open_store(&directory, hash_key)?, directory }, machine)?;
        offline.manifest.log_time = now;
        offline.machine.advance(now);
        Ok(offline)
    }

    fn of(seed: Seed, mut machine: M) -> Result<Self, Fault> {
        let manifest = restore(seed.store.latest(), &mut machine, Version::LATEST)?;
        let mut environment = Environment::default();
        environment.version = manifest.control_state.membership.version.max(Version::V2);
        environment.date_offset_micros = manifest.control_state.date_offset;
        machine.set_environment(environment);
        Ok(Self { machine, seed, manifest })
    }

    /// Its time.
    pub fn now(&self) -> LogTime {
        self.manifest.log_time
    }

    /// Runs a request as a batch of its own, and returns the reply.
    pub fn run(&mut self, request: Request) -> Result<Vec<u8>, Fault> {
        let now = self.now();
        let reply = match request {
            Request::Command(command) => {
                self.machine.advance(now);
                self.machine.apply(&command, &mut Context::new(now, [0; 32]))
            }
            Request::Query(query) | Request::LocalQuery(query) => self.machine.query(&query, now),
            _ => unreachable!("there is no other kind of request"),
        };
        self.machine.release_events();
        if self.machine.tables().iter().map(|(_, table)| table.unsaved_bytes()).sum::<usize>()
            > UNSAVED_BYTES_MAX
        {
            self.save()?;
        }
        Ok(reply)
    }

    fn save(&mut self) -> Result<(), Fault> {
        let (store, mut metadata) =
            (&mut self.seed.store, first_header(&self.manifest).chain(self.machine.snapshot()));
        store.save(&store.latest().freeze(self.machine.tables()), &mut metadata, 1)?;
        store.latest().rebase(self.machine.tables());
        Ok(())
    }

    /// Makes the machine's state a seed.
    pub fn finish(mut self, salt: u32) -> Result<(), Fault> {
        self.save()?;
        self.seed.seal(salt)
    }
}
