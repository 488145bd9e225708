//! Reserves ports across threads and processes.

use std::env;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::ops::RangeInclusive;

use rustix::net::{AddressFamily, SocketType, bind, socket, sockopt};

const BUS_OFFSET: u16 = 10_000;

/// Below the ephemeral range, bus ports included, so that no outgoing connection takes a stopped node's port.
const DEFAULT_RANGE: RangeInclusive<u16> = 8_100..=9_999;

/// A free TCP port whose bus port is free too. No other harness takes it until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock: it leaves TCP alone and dies with the process.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_run(1).remove(0)
    }

    /// Reserves `count` consecutive ports, within `KEELKV_TEST_PORTS` (`FIRST-LAST`) if that is set.
    pub fn reserve_run(count: u16) -> Vec<Self> {
        let range = env::var("KEELKV_TEST_PORTS").map_or(DEFAULT_RANGE, |text| {
            let bounds = text
                .split_once('-')
                .and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
            bounds.expect("KEELKV_TEST_PORTS has the form FIRST-LAST")
        });
        Self::reserve_run_in(range, count)
    }

    /// Reserves a port within `range`, whatever `KEELKV_TEST_PORTS` is.
    pub fn reserve_in(range: RangeInclusive<u16>) -> Self {
        Self::reserve_run_in(range, 1).remove(0)
    }

    fn reserve_run_in(range: RangeInclusive<u16>, count: u16) -> Vec<Self> {
        let firsts = *range.start()..=range.end() + 1 - count;
        (0..firsts.len() * 4)
            .map(|_| fastrand::u16(firsts.clone()))
            .find_map(|first| (first..first + count).map(Self::try_reserve).collect())
            .unwrap_or_else(|| panic!("no {count} free ports in {range:?}"))
    }

    fn try_reserve(number: u16) -> Option<Self> {
        let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        // A child that another thread is spawning can keep a probe open for a moment, so it must not listen.
        for port in [number, number.checked_add(BUS_OFFSET)?] {
            let probe = socket(AddressFamily::INET, SocketType::STREAM, None).ok()?;
            sockopt::set_socket_reuseaddr(&probe, true).ok()?;
            bind(&probe, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)).ok()?;
        }
        Some(Self { number, _lock: lock })
    }

    pub fn number(&self) -> u16 {
        self.number
    }
}
