//! The circles, boxes and polygons that are searched, and the cells that cover them.

use libm::{atan2, cos, sin};

use super::grid::{Area, Cell, DEPTH_MAX, EARTH_RADIUS_METRES, Point, degrees, radians};

const HALF_EQUATOR_METRES: f64 = 20_037_726.37;

/// A cell and its neighbours, as steps to the east and north. Unsorted results come in this order.
const NEIGHBOURS: [[i32; 2]; 9] =
    [[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0], [1, 1], [-1, 1], [1, -1], [-1, -1]];

/// Lengths are in metres.
pub(super) enum Outline {
    Circle { radius: f64 },
    Box { width: f64, height: f64 },
    Polygon(Vec<Point>),
}

/// What a search looks within.
pub(super) struct Region {
    /// Distances are measured from here.
    pub(super) centre: Point,
    pub(super) outline: Outline,
}

/// The mean of the vertices in space, put back on the surface.
pub(super) fn centroid(vertices: &[Point]) -> Point {
    let [x, y, z] = vertices.iter().fold([0.0; 3], |[x, y, z], vertex| {
        let [longitude, latitude] = [vertex.longitude, vertex.latitude].map(radians);
        [x + cos(latitude) * cos(longitude), y + cos(latitude) * sin(longitude), z + sin(latitude)]
    });
    Point { longitude: degrees(atan2(y, x)), latitude: degrees(atan2(z, (x * x + y * y).sqrt())) }
}

/// Whether a ray from `point` to the east crosses an odd number of the edges, which are straight on a flat map.
fn encloses(vertices: &[Point], point: Point) -> bool {
    let edges = vertices.iter().zip(vertices.last().into_iter().chain(vertices));
    let is_crossed = |(from, to): &(&Point, &Point)| {
        let crossing = || {
            (to.longitude - from.longitude) * (point.latitude - from.latitude)
                / (to.latitude - from.latitude)
                + from.longitude
        };
        (from.latitude > point.latitude) != (to.latitude > point.latitude)
            && point.longitude < crossing()
    };
    edges.filter(is_crossed).count() % 2 == 1
}

impl Region {
    /// How many steps it takes to test one point.
    pub(super) fn steps_per_point(&self) -> usize {
        100 + if let Outline::Polygon(vertices) = &self.outline { vertices.len() } else { 0 }
    }

    /// The metres from the centre to `point`, if that is within.
    pub(super) fn distance_within(&self, point: Point) -> Option<f64> {
        let distance = || self.centre.metres_to(point);
        match &self.outline {
            Outline::Circle { radius } => Some(distance()).filter(|it| it <= radius),
            Outline::Box { width, height } => {
                let abreast = Point { longitude: self.centre.longitude, ..point };
                let is_within = point.metres_north_or_south(self.centre) <= height / 2.0
                    && point.metres_to(abreast) <= width / 2.0;
                is_within.then(distance)
            }
            Outline::Polygon(vertices) => encloses(vertices, point).then(distance),
        }
    }

    fn bounds(&self) -> Area {
        let (east, north) = match &self.outline {
            Outline::Circle { radius } => (*radius, *radius),
            Outline::Box { width, height } => (width / 2.0, height / 2.0),
            Outline::Polygon(vertices) => {
                let span = |of: fn(&Point) -> f64| {
                    vertices.iter().map(of).fold(f64::MAX, f64::min)
                        ..=vertices.iter().map(of).fold(f64::MIN, f64::max)
                };
                return Area {
                    longitudes: span(|it| it.longitude),
                    latitudes: span(|it| it.latitude),
                };
            }
        };
        let (Point { longitude, latitude }, north) =
            (self.centre, degrees(north / EARTH_RADIUS_METRES));
        // A metre is the most degrees at the edge that is nearer to a pole.
        let east = degrees(east / EARTH_RADIUS_METRES / cos(radians(latitude.abs() + north)));
        Area {
            longitudes: longitude - east..=longitude + east,
            latitudes: latitude - north..=latitude + north,
        }
    }

    /// The metres from the centre to the farthest corner.
    fn reach(&self, bounds: &Area) -> f64 {
        match &self.outline {
            Outline::Circle { radius } => *radius,
            Outline::Box { width, height } => {
                (width / 2.0 * (width / 2.0) + height / 2.0 * (height / 2.0)).sqrt()
            }
            Outline::Polygon(_) => {
                let ends = |range: &std::ops::RangeInclusive<f64>| [*range.start(), *range.end()];
                let corners = ends(&bounds.longitudes).map(|longitude| {
                    ends(&bounds.latitudes).map(|latitude| Point { longitude, latitude })
                });
                corners
                    .as_flattened()
                    .iter()
                    .map(|&it| self.centre.metres_to(it))
                    .fold(0.0, f64::max)
            }
        }
    }

    /// The depth at which a cell is about as large as the region.
    fn depth(&self, bounds: &Area) -> u32 {
        let reach = self.reach(bounds);
        if reach == 0.0 {
            return DEPTH_MAX;
        }
        let lengths = std::iter::successors(Some(reach), |length| Some(2.0 * length));
        let doublings = lengths.take_while(|&length| length < HALF_EQUATOR_METRES).count();
        // Cells grow narrow towards the poles.
        let narrowing = [66.0, 80.0].iter().filter(|&&it| self.centre.latitude.abs() > it).count();
        doublings.saturating_sub(1 + narrowing).clamp(1, DEPTH_MAX as usize) as u32
    }

    /// Up to nine cells that cover it.
    pub(super) fn cells(&self) -> Vec<Cell> {
        let bounds = self.bounds();
        let mut depth = self.depth(&bounds);
        // Whether the region goes on beyond `cell` in each of the directions.
        let passes = |cell: Cell, [east, north]: [i32; 2]| {
            let (area, beyond) = (
                cell.area(),
                |own: &std::ops::RangeInclusive<f64>, all: &std::ops::RangeInclusive<f64>, step| {
                    match step {
                        1 => own.end() <= all.end(),
                        -1 => own.start() >= all.start(),
                        _ => true,
                    }
                },
            );
            beyond(&area.longitudes, &bounds.longitudes, east)
                && beyond(&area.latitudes, &bounds.latitudes, north)
        };
        let first = Cell::around(self.centre, depth);
        if depth > 1
            && NEIGHBOURS[1..5]
                .iter()
                .any(|&[east, north]| passes(first.moved(east, north), [east, north]))
        {
            depth -= 1;
        }
        let (centre, mut cells) = (Cell::around(self.centre, depth), Vec::new());
        for [east, north] in
            NEIGHBOURS.into_iter().filter(|&steps| depth == 1 || passes(centre, steps))
        {
            let cell = centre.moved(east, north);
            if !cells.contains(&cell) {
                cells.push(cell);
            }
        }
        cells
    }
}
