//! Two ways to draw a rank, from 0, with a chance that falls as a power of the rank.

use fastrand::Rng;

/// The original's fixed skew.
const SKEW: f64 = 0.99;
/// 1 / (1 - SKEW). Being whole, it turns the costly `powf` into eight multiplications.
const EXPONENT: i32 = 100;

/// A number in [0, 1).
#[inline]
pub fn unit(rng: &mut Rng) -> f64 {
    (rng.u64(..) >> 11).cast_signed() as f64 / (1u64 << 53) as f64
}

/// The original's generator: the approximation in Gray et al., "Quickly Generating Billion-Record
/// Synthetic Databases", which is exact for the first two ranks.
#[derive(Clone, Copy)]
pub struct Zipfian {
    items: u64,
    eta: f64,
    /// The chance of rank 0, and of rank 0 or 1.
    first: [f64; 2],
}

impl Zipfian {
    pub fn new(items: u64) -> Self {
        let items = items.max(1);
        let first = [1.0, 1.0 + 0.5f64.powf(SKEW)].map(|sum| sum / zeta(items));
        let eta = (1.0 - (2.0 / items as f64).powf(1.0 - SKEW)) / (1.0 - first[1]);
        Self { items, eta, first }
    }

    pub fn items(&self) -> u64 {
        self.items
    }

    #[inline]
    pub fn rank(&self, rng: &mut Rng) -> u64 {
        let u = unit(rng);
        let tail = self.items as f64 * (self.eta * u - self.eta + 1.0).powi(EXPONENT);
        let tail = (tail as i64).cast_unsigned().min(self.items - 1);
        std::hint::select_unpredictable(u < self.first[1], u64::from(u >= self.first[0]), tail)
    }
}

/// The sum of k^-SKEW for k up to `items`, in constant time by the Euler-Maclaurin formula.
fn zeta(items: u64) -> f64 {
    /// The Riemann zeta function at SKEW.
    const CONSTANT: f64 = -99.423_512_977_728_2;
    if items < 100 {
        return (1..=items).map(|k| (k as f64).powf(-SKEW)).sum();
    }
    let n = items as f64;
    CONSTANT + n.powf(-SKEW) * (n / (1.0 - SKEW) + 0.5 - SKEW / (12.0 * n))
}

/// Zipf's law exactly, for any skew, by Hörmann and Derflinger's rejection-inversion.
#[derive(Clone, Copy)]
pub struct TrueZipf {
    items: f64,
    skew: f64,
    /// The areas under the density between which a draw falls.
    areas: (f64, f64),
    /// A draw no further than this below its rank needs no test.
    squeeze: f64,
}

impl TrueZipf {
    pub fn new(items: u64, skew: f64) -> Self {
        let items = items.max(1) as f64;
        let areas = (area(1.5, skew) - 1.0, area(items + 0.5, skew));
        let squeeze = 2.0 - inverse_area(area(2.5, skew) - 2f64.powf(-skew), skew);
        Self { items, skew, areas, squeeze }
    }

    #[inline]
    pub fn rank(&self, rng: &mut Rng) -> u64 {
        let Self { items, skew, areas: (low, high), squeeze } = *self;
        loop {
            let drawn = low + unit(rng) * (high - low);
            let x = inverse_area(drawn, skew);
            let rank = ((x + 0.5) as i64).clamp(1, items as i64);
            let k = rank as f64;
            if k - x <= squeeze || drawn >= area(k + 0.5, skew) - k.powf(-skew) {
                return rank as u64 - 1;
            }
        }
    }
}

/// Closer to 1 than this, the general formulas lose more precision than the limit at 1 does.
const NEAR_ONE: f64 = 1e-7;

/// The integral of t^-skew from 1 to x.
fn area(x: f64, skew: f64) -> f64 {
    let power = 1.0 - skew;
    if power.abs() < NEAR_ONE { x.ln() } else { (x.powf(power) - 1.0) / power }
}

#[inline]
fn inverse_area(area: f64, skew: f64) -> f64 {
    let power = 1.0 - skew;
    if power.abs() < NEAR_ONE { area.exp() } else { (area * power + 1.0).powf(1.0 / power) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeta_is_the_sum_and_the_originals_constant() {
        for items in [1, 99, 100, 5000] {
            let sum: f64 = (1..=items).map(|k| (k as f64).powf(-SKEW)).sum();
            assert!((zeta(items) - sum).abs() < 1e-8, "{items}: {} {sum}", zeta(items));
        }
        assert!((zeta(10_000_000_000) - 26.469_028_201_783_02).abs() < 1e-8);
    }

    #[test]
    fn the_originals_generator_stays_in_range_with_few_items() {
        let rng = &mut Rng::with_seed(1);
        for items in 1..6 {
            let zipfian = Zipfian::new(items);
            assert_eq!((0..1000).map(|_| zipfian.rank(rng)).max(), Some(items - 1));
        }
    }

    #[test]
    fn true_zipf_follows_the_law_at_any_skew() {
        const DRAWS: usize = 200_000;
        let rng = &mut Rng::with_seed(1);
        for skew in [0.0, 0.5, 0.99, 1.0, 1.5, 4.0, 100.0] {
            let zipf = TrueZipf::new(50, skew);
            let mut counts = [0.0; 50];
            (0..DRAWS).for_each(|_| counts[zipf.rank(rng) as usize] += 1.0);
            let weights = (1..=50).map(|k| f64::from(k).powf(-skew));
            let scale = DRAWS as f64 / weights.clone().sum::<f64>();
            for (count, expected) in counts.into_iter().zip(weights.map(|weight| weight * scale)) {
                let allowed = 5.0 * expected.sqrt() + 1.0;
                assert!((count - expected).abs() < allowed, "{skew}: {count} for {expected}");
            }
        }
    }
}
