//! Geo commands on single members. A geo index is a sorted set.

mod grid;
mod region;
pub(super) mod search;

use smallvec::SmallVec;

use self::grid::{LATITUDE_MAX, LONGITUDE_MAX, Point};
use super::Call;
use super::sorted::{self, Addition};
use super::words::{double, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Database;
use crate::keyspace::Kind::SortedSet;
use crate::resp::Reply;

fn point(longitude: &[u8], latitude: &[u8]) -> Result<Point, CommandError> {
    let (longitude, latitude) = (double(longitude)?, double(latitude)?);
    if longitude.abs() > LONGITUDE_MAX || latitude.abs() > LATITUDE_MAX {
        return Err(
            format!("ERR invalid longitude,latitude pair {longitude:.6},{latitude:.6}").into()
        );
    }
    Ok(Point { longitude, latitude })
}

fn metres_per(unit: &[u8]) -> Result<f64, CommandError> {
    match &keyword(unit)[..] {
        b"M" => Ok(1.0),
        b"KM" => Ok(1000.0),
        b"FT" => Ok(0.3048),
        b"MI" => Ok(1609.34),
        _ => Err(CommandError::new("ERR unsupported unit provided. please use M, KM, FT, MI")),
    }
}

fn show_point(point: Point, reply: &mut Reply) {
    reply.array(2);
    for coordinate in [point.longitude, point.latitude] {
        reply.decimal(format!("{coordinate:.17}").trim_end_matches('0').trim_end_matches('.'));
    }
}

fn show_distance(distance: f64, reply: &mut Reply) {
    reply.bulk(format!("{distance:.4}"));
}

pub(super) fn geoadd(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (mut addition, mut words) = (Addition::default(), &call.args[1..]);
    while let [option, rest @ ..] = words {
        *match &keyword(option)[..] {
            b"NX" => &mut addition.nx,
            b"XX" => &mut addition.xx,
            b"CH" => &mut addition.counts_changes,
            _ => break,
        } = true;
        words = rest;
    }
    let (triples, rest) = words.as_chunks();
    if triples.is_empty() || !rest.is_empty() || (addition.nx && addition.xx) {
        return Err(CommandError::SYNTAX);
    }
    let pairs = triples
        .iter()
        .map(|&[longitude, latitude, name]| Ok((name, point(longitude, latitude)?.score())));
    sorted::add(
        db,
        addition,
        &pairs.collect::<Result<SmallVec<[_; 4]>, CommandError>>()?,
        call,
        reply,
    )
}

/// GEOPOS and GEOHASH.
pub(super) fn locate(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let set = db.read(call.args[0], SortedSet, call.now)?;
    call.budget.pay_ahead(call.args.len(), crate::budget::cost::CHANGE)?;
    reply.array(call.args.len() - 1);
    for name in &call.args[1..] {
        match (set.score(name).map(Point::of_score), call.name) {
            (Some(point), "geopos") => show_point(point, reply),
            (Some(point), _) => reply.bulk(point.geohash()),
            (None, "geopos") => reply.null_array(),
            (None, _) => reply.null(),
        }
    }
    Ok(())
}

pub(super) fn geodist(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let unit = match call.args[3..] {
        [] => 1.0,
        [unit] => metres_per(unit)?,
        _ => return Err(CommandError::SYNTAX),
    };
    let set = db.read(call.args[0], SortedSet, call.now)?;
    match [call.args[1], call.args[2]].map(|name| set.score(name).map(Point::of_score)) {
        [Some(from), Some(to)] => show_distance(from.metres_to(to) / unit, reply),
        _ => reply.null(),
    }
    Ok(())
}
