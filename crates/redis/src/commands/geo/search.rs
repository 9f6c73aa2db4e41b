//! GEOSEARCH, GEORADIUS and their kin.

use super::grid::Point;
use super::region::{Outline, Region, centroid};
use super::{metres_per, point, show_distance, show_point};
use crate::budget::{cost, memory};
use crate::commands::Call;
use crate::commands::sorted::{own, store};
use crate::commands::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::SortedSet;
use crate::keyspace::{Database, View};
use crate::number::{parse_double, parse_integer};
use crate::resp::Reply;

/// How a search has been told its centre.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Member,
    Coordinates,
}

/// The arguments of a search.
#[derive(Default)]
struct Search<'a> {
    origin: Option<Origin>,
    centre: Point,
    outline: Option<Outline>,
    metres_per_unit: f64,
    with_distance: bool,
    with_hash: bool,
    with_coordinates: bool,
    is_descending: Option<bool>,
    count: Option<usize>,
    /// Whether the first that are found will do, and not only the nearest.
    takes_any: bool,
    destination: Option<&'a [u8]>,
    stores_distance: bool,
}

/// A member within the region.
struct Found<'a> {
    name: &'a [u8],
    score: f64,
    /// In the search's unit.
    distance: f64,
}

fn length(word: &[u8], what: &str) -> Result<f64, CommandError> {
    parse_double(word).ok_or_else(|| format!("ERR need numeric {what}").into())
}

impl<'a> Search<'a> {
    fn parse(set: &View<'_>, call: Call<'a>) -> Result<Self, CommandError> {
        let (mut search, is_radius) = (Self::default(), call.name.starts_with("georadius"));
        let mut words = match call.args {
            [_, member, radius, unit, rest @ ..] if call.name.contains("bymember") => {
                search.start_from(set, member)?;
                if !set.is_empty() {
                    search.set_radius(radius, unit)?;
                }
                rest
            }
            [_, longitude, latitude, radius, unit, rest @ ..] if is_radius => {
                search.centre = point(longitude, latitude)?;
                search.set_radius(radius, unit)?;
                rest
            }
            [destination, _, rest @ ..] if call.name == "geosearchstore" => {
                search.destination = Some(destination);
                rest
            }
            args => &args[1..],
        };
        while let [option, rest @ ..] = words {
            let option = keyword(option);
            let taken = match search.take_option(&option, rest, call)? {
                None if !is_radius => search.take_place(&option, rest, set)?,
                taken => taken,
            };
            words = &rest[taken.ok_or(CommandError::SYNTAX)?..];
        }
        search.check(is_radius, call).map(|()| search)
    }

    fn start_from(&mut self, set: &View<'_>, member: &[u8]) -> Outcome {
        self.origin = Some(Origin::Member);
        if !set.is_empty() {
            let missing = || CommandError::quoting("ERR member ", member, " does not exist");
            self.centre = Point::of_score(set.score(member).ok_or_else(missing)?);
        }
        Ok(())
    }

    fn set_radius(&mut self, radius: &[u8], unit: &[u8]) -> Outcome {
        let radius = Some(length(radius, "radius")?).filter(|&it| it >= 0.0);
        let radius = radius.ok_or(CommandError::new("ERR radius cannot be negative"))?;
        self.metres_per_unit = metres_per(unit)?;
        self.outline = Some(Outline::Circle { radius: radius * self.metres_per_unit });
        Ok(())
    }

    /// Returns how many of the words after `option` belong to it, if it is one that all searches may have.
    fn take_option(
        &mut self,
        option: &[u8],
        rest: &[&'a [u8]],
        call: Call<'_>,
    ) -> Result<Option<usize>, CommandError> {
        match (option, rest, call.name) {
            (b"WITHDIST", ..) => self.with_distance = true,
            (b"WITHHASH", ..) => self.with_hash = true,
            (b"WITHCOORD", ..) => self.with_coordinates = true,
            (b"ANY", ..) => self.takes_any = true,
            (b"ASC" | b"DESC", ..) => self.is_descending = Some(option == b"DESC"),
            (b"STOREDIST", _, "geosearchstore") => self.stores_distance = true,
            (b"COUNT", [count, ..], _) => {
                let count = usize::try_from(integer(count)?).ok().filter(|&it| it > 0);
                self.count = Some(count.ok_or(CommandError::new("ERR COUNT must be > 0"))?);
                return Ok(Some(1));
            }
            (b"STORE" | b"STOREDIST", [key, ..], "georadius" | "georadiusbymember") => {
                (self.destination, self.stores_distance) = (Some(*key), option == b"STOREDIST");
                return Ok(Some(1));
            }
            _ => return Ok(None),
        }
        Ok(Some(0))
    }

    /// Likewise for the options with which GEOSEARCH names its region.
    fn take_place(
        &mut self,
        option: &[u8],
        rest: &[&[u8]],
        set: &View<'_>,
    ) -> Result<Option<usize>, CommandError> {
        let is_polygon = matches!(self.outline, Some(Outline::Polygon(_)));
        Ok(Some(match (option, rest, self.origin, &self.outline) {
            (b"FROMMEMBER", [member, ..], None | Some(Origin::Member), _) if !is_polygon => {
                self.start_from(set, member).map(|()| 1)?
            }
            (b"FROMLONLAT", [longitude, latitude, ..], None | Some(Origin::Coordinates), _)
                if !is_polygon =>
            {
                (self.centre, self.origin) =
                    (point(longitude, latitude)?, Some(Origin::Coordinates));
                2
            }
            (b"BYRADIUS", [radius, unit, ..], _, None | Some(Outline::Circle { .. })) => {
                self.set_radius(radius, unit).map(|()| 2)?
            }
            (b"BYBOX", [width, height, unit, ..], _, None | Some(Outline::Box { .. })) => {
                let (width, height) = (length(width, "width")?, length(height, "height")?);
                if width < 0.0 || height < 0.0 {
                    return Err(CommandError::new("ERR height or width cannot be negative"));
                }
                self.metres_per_unit = metres_per(unit)?;
                let [width, height] = [width, height].map(|it| it * self.metres_per_unit);
                self.outline = Some(Outline::Box { width, height });
                3
            }
            (b"BYPOLYGON", [count, _, ..], None, None | Some(Outline::Polygon(_))) => {
                let count = parse_integer(count)
                    .ok_or(CommandError::new("ERR invalid number of vertices"))?;
                let pairs =
                    rest[1..].as_chunks().0.get(..count.max(0) as usize).filter(|it| it.len() >= 3);
                let pairs = pairs.ok_or(CommandError::new(
                    "ERR GEOSEARCH BYPOLYGON must have at least 3 vertices",
                ))?;
                let vertices = pairs.iter().map(|[longitude, latitude]| point(longitude, latitude));
                let vertices = vertices.collect::<Result<Vec<_>, _>>()?;
                (self.centre, self.metres_per_unit) = (centroid(&vertices), 1.0);
                self.outline = Some(Outline::Polygon(vertices));
                1 + 2 * pairs.len()
            }
            _ => return Ok(None),
        }))
    }

    fn check(&self, is_radius: bool, call: Call<'_>) -> Outcome {
        let (name, is_polygon) =
            (call.name.to_uppercase(), matches!(self.outline, Some(Outline::Polygon(_))));
        let refusal = if self.destination.is_some() && self.extras() > 0 {
            let what = if is_radius { "STORE option in GEORADIUS" } else { &name };
            format!("{what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options")
        } else if !is_radius && self.origin.is_none() && !is_polygon {
            format!("exactly one of FROMMEMBER or FROMLONLAT can be specified for {name}")
        } else if !is_radius && self.outline.is_none() {
            format!("exactly one of BYRADIUS, BYBOX and BYPOLYGON can be specified for {name}")
        } else if self.takes_any && self.count.is_none() {
            "the ANY argument requires COUNT argument".into()
        } else {
            return Ok(());
        };
        Err(format!("ERR {refusal}").into())
    }

    /// How many things are shown of each member, besides its name.
    fn extras(&self) -> usize {
        [self.with_distance, self.with_hash, self.with_coordinates]
            .into_iter()
            .filter(|&it| it)
            .count()
    }

    fn run<'s>(
        &mut self,
        set: &'s View<'_>,
        call: Call<'_>,
    ) -> Result<Vec<Found<'s>>, CommandError> {
        let Some(outline) = self.outline.take() else { return Ok(Vec::new()) };
        let (region, mut found) = (Region { centre: self.centre, outline }, Vec::new());
        let enough = self.count.filter(|_| self.takes_any).unwrap_or(usize::MAX);
        let ranks = region.cells().into_iter().map(|cell| {
            let [first, end] = cell.scores().map(|score| set.rank(&[], score));
            first..end
        });
        for (name, score) in ranks.flat_map(|ranks| set.ranked(ranks)) {
            // A limit is charged less than an allowance, so that a worker can search the largest sets.
            call.budget.pay_ahead(1, cost::ELEMENT)?;
            call.budget.spend(
                region.steps_per_point() / if call.budget.is_allowance() { 1 } else { 16 },
            )?;
            if let Some(metres) = region.distance_within(Point::of_score(score)) {
                call.budget.gather(1, memory::INDEXED)?;
                found.push(Found { name, score, distance: metres / self.metres_per_unit });
            }
            if found.len() == enough {
                break;
            }
        }
        let nearest_first = self.count.filter(|_| !self.takes_any).map(|_| false);
        match self.is_descending.or(nearest_first) {
            Some(false) => found.sort_by(|a, b| a.distance.total_cmp(&b.distance)),
            Some(true) => found.sort_by(|a, b| b.distance.total_cmp(&a.distance)),
            None => {}
        }
        found.truncate(self.count.unwrap_or(usize::MAX));
        Ok(found)
    }

    fn show(&self, found: &[Found<'_>], call: Call<'_>, reply: &mut Reply) -> Outcome {
        call.budget.pay_ahead(found.len() * self.extras(), cost::CHANGE)?;
        reply.array(found.len());
        for &Found { name, score, distance } in found {
            if self.extras() > 0 {
                reply.array(1 + self.extras());
            }
            reply.bulk(name);
            if self.with_distance {
                show_distance(distance, reply);
            }
            if self.with_hash {
                reply.integer(score as i64);
            }
            if self.with_coordinates {
                show_point(Point::of_score(score), reply);
            }
        }
        Ok(())
    }
}

/// The searches that cannot store.
pub(crate) fn search(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let set = db.read(call.args[0], SortedSet, call.now)?;
    let mut search = Search::parse(&set, call)?;
    let found = search.run(&set, call)?;
    search.show(&found, call, reply)
}

pub(crate) fn search_and_store(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_radius = call.name != "geosearchstore";
    let set = db.read(call.args[usize::from(!is_radius)], SortedSet, call.now)?;
    let mut search = Search::parse(&set, call)?;
    let found = search.run(&set, call)?;
    let Some(destination) = search.destination else {
        // A write takes what it returns from the allowance.
        call.budget.pay_ahead(
            found.iter().map(|it| it.name.len()).sum::<usize>() / cost::BYTES_PER_STEP,
            1,
        )?;
        return search.show(&found, call, reply);
    };
    let members = found
        .iter()
        .map(|it| (it.name, if search.stores_distance { it.distance } else { it.score }));
    let members = own(members.collect(), call)?;
    drop(set);
    store(db, destination, if is_radius { "georadiusstore" } else { call.name }, &members, reply)
}
