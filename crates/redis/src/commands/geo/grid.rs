//! Places on the Earth, and the scores that stand for them in a sorted set.
//!
//! A score is a geohash: the bits of a cell's row and column, in turns. So the members of any cell, at any depth, are
//! one range of scores. The functions are those of `libm`, which give the same bits on every machine.

use std::ops::RangeInclusive;

use libm::{asin, cos, sin};

pub(super) const EARTH_RADIUS_METRES: f64 = 6_372_797.560_856;

/// Latitudes end where the Web Mercator projection does.
pub(super) const LONGITUDE_MAX: f64 = 180.0;
pub(super) const LATITUDE_MAX: f64 = 85.051_128_78;

/// The bits of a row or a column in a score.
pub(super) const DEPTH_MAX: u32 = 26;

const RADIANS_PER_DEGREE: f64 = std::f64::consts::PI / 180.0;

pub(super) fn radians(degrees: f64) -> f64 {
    degrees * RADIANS_PER_DEGREE
}

pub(super) fn degrees(radians: f64) -> f64 {
    radians / RADIANS_PER_DEGREE
}

/// A place, in degrees.
#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    pub(super) longitude: f64,
    pub(super) latitude: f64,
}

impl Point {
    /// The middle of the smallest cell.
    pub(super) fn of_score(score: f64) -> Self {
        let bits = if score < 0.0 { score as i64 as u64 } else { score as u64 };
        let area =
            Cell { row: even_bits(bits), column: even_bits(bits >> 1), depth: DEPTH_MAX }.area();
        let middle = |range: RangeInclusive<f64>, most: f64| {
            ((range.start() + range.end()) / 2.0).clamp(-most, most)
        };
        Self {
            longitude: middle(area.longitudes, LONGITUDE_MAX),
            latitude: middle(area.latitudes, LATITUDE_MAX),
        }
    }

    pub(super) fn score(self) -> f64 {
        Cell::around(self, DEPTH_MAX).bits() as f64
    }

    /// Its standard geohash, whose rows reach the poles.
    pub(super) fn geohash(self) -> [u8; 11] {
        const DIGITS: &[u8] = b"0123456789bcdefghjkmnpqrstuvwxyz";
        let bits =
            Cell { row: position(self.latitude, 90.0, DEPTH_MAX), ..Cell::around(self, DEPTH_MAX) }
                .bits();
        // Valkey leaves the last two bits out.
        let digit = |at: usize| {
            if at < 10 { bits >> (2 * DEPTH_MAX as usize - 5 * (at + 1)) & 0x1f } else { 0 }
        };
        std::array::from_fn(|at| DIGITS[digit(at) as usize])
    }

    pub(super) fn metres_north_or_south(self, other: Self) -> f64 {
        EARTH_RADIUS_METRES * (radians(other.latitude) - radians(self.latitude)).abs()
    }

    /// By the haversine formula.
    pub(super) fn metres_to(self, other: Self) -> f64 {
        let across = sin((radians(other.longitude) - radians(self.longitude)) / 2.0);
        if across.abs() <= 1e-15 {
            return self.metres_north_or_south(other);
        }
        let [from, to] = [self.latitude, other.latitude].map(radians);
        let along = sin((to - from) / 2.0);
        let haversine = along * along + cos(from) * cos(to) * across * across;
        2.0 * EARTH_RADIUS_METRES * asin(haversine.sqrt().min(1.0))
    }
}

/// All between two meridians and two parallels.
pub(super) struct Area {
    pub(super) longitudes: RangeInclusive<f64>,
    pub(super) latitudes: RangeInclusive<f64>,
}

/// One cell of a grid with 2 to the `depth` rows and columns.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Cell {
    row: u32,
    column: u32,
    depth: u32,
}

fn position(coordinate: f64, most: f64, depth: u32) -> u32 {
    ((coordinate + most) / (2.0 * most) * f64::from(1_u32 << depth)) as u32
}

fn even_bits(bits: u64) -> u32 {
    (0..u32::BITS).fold(0, |all, at| all | ((bits >> (2 * at) & 1) as u32) << at)
}

/// Puts a zero above each bit.
fn spread(bits: u32) -> u64 {
    const MASKS: [u64; 5] = [
        0x0000_ffff_0000_ffff,
        0x00ff_00ff_00ff_00ff,
        0x0f0f_0f0f_0f0f_0f0f,
        0x3333_3333_3333_3333,
        0x5555_5555_5555_5555,
    ];
    MASKS
        .iter()
        .zip([16, 8, 4, 2, 1])
        .fold(bits.into(), |bits: u64, (mask, shift)| (bits | bits << shift) & mask)
}

impl Cell {
    pub(super) fn around(point: Point, depth: u32) -> Self {
        Self {
            row: position(point.latitude, LATITUDE_MAX, depth),
            column: position(point.longitude, LONGITUDE_MAX, depth),
            depth,
        }
    }

    fn bits(self) -> u64 {
        spread(self.row) | spread(self.column) << 1
    }

    /// The first score within it, and the first beyond.
    pub(super) fn scores(self) -> [f64; 2] {
        [self.bits(), self.bits() + 1].map(|bits| (bits << (2 * (DEPTH_MAX - self.depth))) as f64)
    }

    pub(super) fn area(self) -> Area {
        let edge = |position: f64, most: f64| {
            -most + position / f64::from(1_u32 << self.depth) * (2.0 * most)
        };
        let span = |position: u32, most| {
            edge(position.into(), most)..=edge(f64::from(position) + 1.0, most)
        };
        Area {
            longitudes: span(self.column, LONGITUDE_MAX),
            latitudes: span(self.row, LATITUDE_MAX),
        }
    }

    /// The grid wraps around in both directions.
    pub(super) fn moved(self, east: i32, north: i32) -> Self {
        let shift = |position: u32, by: i32| {
            if by == 0 { position } else { position.wrapping_add_signed(by) % (1 << self.depth) }
        };
        Self { row: shift(self.row, north), column: shift(self.column, east), ..self }
    }
}
