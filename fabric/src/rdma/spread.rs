//! Which of the cards that reach a node a lane should take.
//!
//! Of the best cards, a lane takes one on its thread's NUMA node, and of those the one with the
//! fewest lanes. Speed comes before nearness, since a host's management card is near to some CPUs too.

use std::cmp::Reverse;

use super::dialler::Way;

/// Cards of one grade are equals.
type Grade = (bool, bool, u32);

/// A way as the calling thread sees it now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    grade: Grade,
    is_near: bool,
    lanes: Reverse<usize>,
}

impl Merit {
    fn of(way: &Way) -> Self {
        let lanes = Reverse(way.device().lanes_on(way.port.number));
        Self { grade: grade(way), is_near: way.device().is_near(), lanes }
    }

    /// Whether a lane that is counted in `current` would gain by moving here.
    fn is_worth_leaving(self, current: Self) -> bool {
        Self { lanes: Reverse(self.lanes.0 + 1), ..self } > current
    }
}

pub fn grade(way: &Way) -> Grade {
    (!way.port.emulated, way.port.has_atomics, way.port.gigabits)
}

/// `salt` breaks ties, so that the processes of a host do not all begin on one card.
pub fn pick(ways: &[Way], salt: usize) -> Option<&Way> {
    let (front, back) = ways.split_at(salt.checked_rem(ways.len())?);
    back.iter().chain(front).max_by_key(|way| Merit::of(way))
}

pub fn has_better(ways: &[Way], current: &Way) -> bool {
    ways.len() > 1 && ways.iter().any(|way| Merit::of(way).is_worth_leaving(Merit::of(current)))
}

/// The other ways that a large transfer on `main` may use as well.
pub fn equals<'a>(ways: &'a [Way], main: &'a Way) -> impl Iterator<Item = &'a Way> {
    let standing = |way: &Way| (grade(way), way.device().is_near());
    ways.iter().filter(move |way| !way.port.is(&main.port) && standing(way) == standing(main))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_moves_for_speed_then_nearness_then_a_difference_of_two_lanes() {
        let merit = |gigabits, is_near, lanes| Merit {
            grade: (true, true, gigabits),
            is_near,
            lanes: Reverse(lanes),
        };
        assert!(merit(400, false, 9).is_worth_leaving(merit(100, true, 1)));
        assert!(merit(400, true, 9).is_worth_leaving(merit(400, false, 1)));
        assert!(merit(400, true, 1).is_worth_leaving(merit(400, true, 3)));
        assert!(!merit(400, true, 2).is_worth_leaving(merit(400, true, 3)));
    }
}
