//! A rolling upgrade amid the faults, which may be held, rolled back and released.

use hedgerow_machine::Version;
use hedgerow_replica::Change;
use rand::RngExt;

use crate::{Violation, World, faults};

/// An operator who installs the next release on one host after another.
pub(crate) struct Upgrade {
    /// Whether it asks for a hold before it installs anything.
    wants_hold: bool,
    /// From then on no member may go back, since the version may rise at any time.
    has_asked_for_release: bool,
    pub(crate) rollbacks: u32,
}

impl Upgrade {
    pub(crate) fn new(rng: &mut impl RngExt) -> Self {
        Self { wants_hold: rng.random_bool(0.7), has_asked_for_release: false, rollbacks: 0 }
    }

    pub(crate) fn act(
        &mut self,
        world: &mut World,
        rng: &mut impl RngExt,
    ) -> Result<(), Violation> {
        let host = rng.random_range(0..world.hosts());
        let may_go_back = !self.has_asked_for_release && is_held(world);
        let outdated = Vec::from_iter(
            (0..world.hosts()).filter(|&it| world.release(it) < World::NEXT_VERSION),
        );
        match rng.random_range(0..10) {
            0..5 if self.wants_hold && !self.has_asked_for_release && !may_go_back => {
                world.ask_for(host, Change::HoldVersion);
            }
            0..3 if may_go_back && !outdated.contains(&host) => {
                self.rollbacks += 1;
                world.install(host, Version::LATEST);
                faults::restart(world, host, rng)?;
            }
            3 if self.wants_hold && outdated.len() < 2 => {
                self.has_asked_for_release = true;
                world.ask_for(host, Change::ReleaseVersion);
            }
            _ if outdated.is_empty() => {}
            _ => {
                let host = outdated[host % outdated.len()];
                world.install(host, World::NEXT_VERSION);
                faults::restart(world, host, rng)?;
            }
        }
        Ok(())
    }
}

/// Whether some honest member says that the version is held where it was at first.
fn is_held(world: &World) -> bool {
    let honest = (0..world.hosts()).filter(|&host| !world.is_byzantine(host));
    honest
        .filter_map(|host| world.status(host))
        .any(|it| it.is_version_held && it.version == Version::LATEST)
}
