//! The alarms that operators raise by hand. They last until they are disarmed.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Keyspace;
use crate::Error;
use crate::command::{Outcome, reply};
use crate::proto::alarm::Kind;
use crate::proto::alarm_request::Action;
use crate::proto::{Alarm, AlarmRequest, AlarmResponse};

const ALARMS_MAX: usize = 256;

/// One alarm, about one member.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Raised {
    kind: i32,
    member: u64,
}

/// Those that are raised.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Alarms(BTreeSet<Raised>);

impl Alarms {
    pub(super) fn has(&self, kind: Kind) -> bool {
        self.0.iter().any(|alarm| alarm.kind == i32::from(kind))
    }

    pub(super) fn list(&self) -> Vec<Alarm> {
        self.0.iter().map(|it| Alarm { member_id: it.member, alarm: it.kind }).collect()
    }
}

impl Keyspace {
    pub(super) fn set_alarm(&mut self, request: AlarmRequest) -> Outcome {
        let (raised, alarms) =
            (Raised { kind: request.alarm, member: request.member_id }, &mut self.alarms.0);
        let is_shown = match request.action() {
            _ if request.alarm() == Kind::None => false,
            Action::Get => false,
            Action::Deactivate => alarms.remove(&raised),
            Action::Activate if alarms.len() >= ALARMS_MAX => return Err(Error::TOO_MANY_REQUESTS),
            Action::Activate => {
                alarms.insert(raised);
                true
            }
        };
        self.pending.have_alarms_changed = true;
        let alarm = Alarm { member_id: request.member_id, alarm: request.alarm };
        reply(&AlarmResponse {
            header: self.header(),
            alarms: Vec::from_iter(is_shown.then_some(alarm)),
        })
    }
}
