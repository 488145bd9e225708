//! Misses at equal resident memory, and resident memory while value sizes shift.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::{Cache, Client};
use crate::options::Options;
use crate::process::{memory_bytes, peak_bytes};
use crate::servers::Product;
use crate::table::{Better, Cell, Table, round};

const PRODUCTS: [Product; 3] = [Product::Keelkv, Product::Redis, Product::Memcached];
const MB: f64 = (1 << 20) as f64;
/// A cache holds about a ninth of the keys.
const KEYS_PER_MEGABYTE: usize = 20_000;
const ZIPF_EXPONENT: f64 = 0.99;
/// With drift, each key moves up one rank in this many requests, and the first is never used again.
const REQUESTS_PER_DRIFT: u64 = 10;
const PIPELINE: usize = 200;
/// There are half as many requests in a period as there are keys. With scans, the last fifth of
/// each asks for keys that are never asked for again.
const PERIODS: usize = 5;
const WARMING_PERIODS: usize = 3;
/// How often in a warming period the limit is fitted to the resident size that is wanted.
const FITS_PER_PERIOD: usize = 10;
/// Each size is written until it has filled the limit once.
const SHIFTING_BYTES: [usize; 10] = [100, 1000, 300, 20_000, 3000, 150, 200_000, 6000, 600, 50_000];
const LARGE_WRITERS: u64 = 4;
static VALUE: [u8; 900_000] = [b'v'; _];

#[derive(Clone, Copy)]
struct Traffic<'a> {
    /// The key of each request, unless a scan takes its place.
    requests: &'a [u64],
    has_scans: bool,
    /// From 64 bytes to 2 KiB, evenly on a logarithmic scale; otherwise 400 bytes.
    mixes_sizes: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let caption = "Misses, in percent of the requests that are not a scan's (resident MB). For the shift \
        and large cases, the peak of resident memory less the idle size, in percent of the limit (the longest round trip).";
    let mut table = Table::new(caption, &PRODUCTS);
    let megabytes = options.megabytes as usize;
    let start = |product, megabytes, order: &str| {
        let policy = ["--maxmemory-policy", &format!("allkeys-{order}")];
        Cache::start(product, options, None, megabytes, &policy)
    };

    let keys = megabytes * KEYS_PER_MEGABYTE;
    let zipf = zipf_requests(keys);
    let drift = zipf.iter().zip(0..).map(|(rank, at)| rank + at / REQUESTS_PER_DRIFT).collect();
    let sessions = session_requests(keys);
    let cases = [
        ("zipf", &zipf, false, false),
        ("zipf-scans", &zipf, true, false),
        ("zipf-mixed", &zipf, false, true),
        ("zipf-mixed-scans", &zipf, true, true),
        ("drift", &drift, false, false),
        ("sessions", &sessions, false, false),
    ];
    for (name, requests, has_scans, mixes_sizes) in cases {
        let traffic = Traffic { requests, has_scans, mixes_sizes };
        let mut orders = vec!["lfu", "lru"];
        orders.retain(|order| options.selects(&format!("{name}-{order}")));
        if orders.is_empty() {
            continue;
        }
        let (misses, resident) = traffic.play(&start(Product::Memcached, megabytes, ""), None)?;
        for order in orders {
            let play =
                |product| traffic.play(&start(product, megabytes / 2, order), Some(resident));
            let results = [play(Product::Keelkv), play(Product::Redis), Ok((misses, resident))];
            let cell = |(value, resident)| Cell { value, remarks: round(resident / MB) };
            let cells = results.map(|result| result.map(cell));
            table.add(&format!("{name}-{order}"), Better::Lower, cells.into());
        }
    }
    for order in ["lfu", "lru", "random"] {
        let name = format!("shift-{order}");
        if options.selects(&name) {
            let peaks = PRODUCTS.map(|product| shift(&start(product, megabytes, order), megabytes));
            table.add(&name, Better::Lower, peaks.into());
        }
    }
    for (name, aof) in [("large", "no"), ("large-aof", "yes")] {
        if options.selects(name) {
            let settings =
                ["--maxmemory-policy", "allkeys-lru", "--io-threads", "2", "--appendonly", aof];
            let peak = |product| {
                large(&Cache::start(product, options, None, megabytes, &settings), megabytes)
            };
            table.add(name, Better::Lower, PRODUCTS.map(peak).into());
        }
    }
    table.finish()
}

fn zipf_requests(keys: usize) -> Vec<u64> {
    let mut total = 0.0;
    let add_weight = |rank| {
        total += (rank as f64).powf(-ZIPF_EXPONENT);
        total
    };
    let (cumulative, mut rng) = ((1..=keys).map(add_weight).collect::<Vec<_>>(), Rng::with_seed(1));
    let pick = |_| {
        let point = rng.f64() * total;
        cumulative.partition_point(|&sum| sum < point) as u64
    };
    (0..PERIODS * keys / 2).map(pick).collect()
}

/// Each key is asked for when it is new, and once more before a cache's worth of others have come.
fn session_requests(keys: usize) -> Vec<u64> {
    let (sessions, mut rng) = ((PERIODS * keys / 4) as u64, Rng::with_seed(1));
    let mut timed: Vec<_> = (0..sessions)
        .flat_map(|key| [(key, key), (key + rng.u64(PIPELINE as u64..keys as u64 / 10), key)])
        .collect();
    timed.sort_unstable();
    timed.into_iter().map(|(_, key)| key).collect()
}

impl Traffic<'_> {
    fn value(self, key: u64) -> &'static [u8] {
        let mixed = 64.0 * 32_f64.powf(Rng::with_seed(key).f64());
        &VALUE[..if self.mixes_sizes { mixed as usize } else { 400 }]
    }

    /// Gets keys, and sets those that miss. Returns the percentage of misses, and the resident bytes.
    fn play(self, cache: &Cache, wanted_bytes: Option<f64>) -> Result<(f64, f64)> {
        let (client, mut requests, mut misses) = (&mut cache.client()?, 0, 0);
        let (period, mut unseen_keys) = (self.requests.len() / PERIODS / PIPELINE, 1 << 32..);
        for (pipeline, keys) in self.requests.chunks(PIPELINE).enumerate() {
            let is_scan = self.has_scans && pipeline % period >= period / 5 * 4;
            let is_warm = pipeline >= WARMING_PERIODS * period;
            if let Some(bytes) = wanted_bytes
                && pipeline.is_multiple_of(period / FITS_PER_PERIOD)
                && !is_warm
            {
                fit_limit(cache, bytes)?;
            }
            let keys =
                if is_scan { unseen_keys.by_ref().take(PIPELINE).collect() } else { keys.to_vec() };
            keys.iter().for_each(|&key| client.queue(key, None));
            client.send()?;
            let mut missed = Vec::new();
            for key in keys {
                missed.extend((!client.receive()?).then(|| (key, self.value(key))));
            }
            if is_warm && !is_scan {
                (requests, misses) = (requests + PIPELINE, misses + missed.len());
            }
            store(cache, client, missed.into_iter())?;
        }
        Ok((100.0 * misses as f64 / requests as f64, memory_bytes(&cache.node)?))
    }
}

/// Sets the limit to what is in use, plus most of what resident memory lacks. It comes from below,
/// because Redis does not shrink when its limit is lowered.
fn fit_limit(cache: &Cache, wanted_bytes: f64) -> Result<()> {
    let client = &mut cache.node.client();
    let used: f64 = client.info("used_memory").parse()?;
    let limit = used + 0.75 * (wanted_bytes - memory_bytes(&cache.node)?).max(0.0);
    let reply = client.try_run(&format!("CONFIG SET maxmemory {limit:.0}"))?;
    ensure!(reply == "OK", "{reply:?}");
    Ok(())
}

/// The peers refuse some sets while they are full, which is left to show in their misses.
fn store<'a>(
    cache: &Cache,
    client: &mut Client,
    items: impl Iterator<Item = (u64, &'a [u8])>,
) -> Result<()> {
    let count = items.map(|(key, value)| client.queue(key, Some(value))).count();
    client.send()?;
    for _ in 0..count {
        ensure!(client.receive()? || cache.product != Product::Keelkv, "a set was refused");
    }
    Ok(())
}

fn shift(cache: &Cache, megabytes: usize) -> Result<Cell> {
    let (client, idle) = (&mut cache.client()?, memory_bytes(&cache.node)?);
    let (mut keys, mut peak, mut longest) = (0.., 0.0, Duration::ZERO);
    for bytes in SHIFTING_BYTES {
        let depth = (64 * 1024 / bytes).max(1);
        let pipelines = (megabytes << 20) / (depth * bytes);
        for pipeline in 0..pipelines {
            let started = Instant::now();
            store(cache, client, keys.by_ref().take(depth).map(|key| (key, &VALUE[..bytes])))?;
            longest = longest.max(started.elapsed());
            if pipeline.is_multiple_of(pipelines.div_ceil(100)) {
                peak = memory_bytes(&cache.node)?.max(peak);
            }
        }
    }
    let remarks = format!("idle {} MB; {} ms", round(idle / MB), longest.as_millis());
    Ok(Cell { value: 100.0 * (peak - idle) / MB / megabytes as f64, remarks })
}

/// Several clients at once write the longest values, until they come to ten times the limit.
fn large(cache: &Cache, megabytes: usize) -> Result<Cell> {
    let (idle, count) = (peak_bytes(&cache.node)?, 10 * (megabytes << 20) / VALUE.len());
    let write = |first| {
        let client = &mut cache.client()?;
        let mut keys = (first..count as u64).step_by(LARGE_WRITERS as usize);
        keys.try_for_each(|key| store(cache, client, [(key, &VALUE[..])].into_iter()))
    };
    thread::scope(|scope| {
        let writers: Vec<_> =
            (0..LARGE_WRITERS).map(|first| scope.spawn(move || write(first))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })?;
    Ok((100.0 * (peak_bytes(&cache.node)? - idle) / MB / megabytes as f64).into())
}
