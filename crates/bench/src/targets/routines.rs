//! What an operator does to a cluster, through the command line.

use anyhow::ensure;
use rustix::process::Signal;

use super::Cluster;

/// What a [tour](Cluster::tour) means for a member's clients.
#[derive(Clone, Copy, Debug)]
pub enum Turn {
    /// They may start.
    Serves(usize),
    /// They must stop.
    Leaves(usize),
}

impl Cluster {
    /// Adds a member, starts it, and returns its number once it votes.
    pub fn grow(&mut self) -> anyhow::Result<usize> {
        let (member, contact) = self.make_room()?;
        self.administer(&["member", "add"], &[&contact.to_string()])?;
        self.revive(member).map(|()| member)
    }

    /// Replaces a member, whether it runs or not, and waits until the new one votes.
    pub fn replace(&mut self, member: usize) -> anyhow::Result<()> {
        self.administer(&["member", "replace"], &[&format!("m{member}")])?;
        self.revive(member)
    }

    fn revive(&mut self, member: usize) -> anyhow::Result<()> {
        self.restart(member).and_then(|()| self.wait_until_ready(member))
    }

    /// Waits until a member has stopped by itself, and without an error.
    pub fn await_exit(&mut self, member: usize) -> anyhow::Result<()> {
        let exit = self.processes[member].take().expect("the member is running").exit_status()?;
        ensure!(exit.success(), "{exit}: {}", std::fs::read_to_string(self.log(member))?);
        Ok(())
    }

    /// Grows a cluster by four, removes its leader twice, replaces each member that is left,
    /// and restarts each.
    pub fn tour(
        &mut self,
        mut on_turn: impl FnMut(&Self, Turn) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut members = Vec::from_iter(0..self.processes.len());
        members.iter().try_for_each(|&member| on_turn(self, Turn::Serves(member)))?;
        for _ in 0..4 {
            members.push(self.grow()?);
            on_turn(self, Turn::Serves(members.len() - 1))?;
        }
        for _ in 0..2 {
            let is_member = |leader: &usize| members.contains(leader);
            let leader = crate::wait_until("one of them leads", || {
                self.leader(members[0]).ok().filter(is_member)
            })?;
            members.retain(|&member| member != leader);
            on_turn(self, Turn::Leaves(leader))?;
            self.administer(&["member", "remove"], &[&format!("m{leader}")])?;
            self.await_exit(leader)?;
        }
        for &member in &members {
            on_turn(self, Turn::Leaves(member))?;
            self.replace(member)?;
            on_turn(self, Turn::Serves(member))?;
        }
        for &member in &members {
            on_turn(self, Turn::Leaves(member))?;
            self.process(member).signal(Signal::TERM)?;
            self.await_exit(member)?;
            self.revive(member)?;
            on_turn(self, Turn::Serves(member))?;
        }
        Ok(())
    }
}
