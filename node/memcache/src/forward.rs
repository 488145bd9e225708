//! Carries operations to the servers that hold their keys, and answers them in order.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use keelkv_engine::BoxFuture;
use tokio::time::{Instant, sleep};

use crate::Service;
use crate::operation::{Failure, Operation, Status};
use crate::protocol::{GetFailure, Request, upstream};

/// How long an operation waits for its key to have a server, as during a failover.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// A server, by a number that its router chooses.
pub type Place = u64;

pub struct Parcel {
    /// In the text protocol. Each gets one reply.
    pub requests: Vec<u8>,
    pub count: usize,
    /// The owner of their slot has sent them on to the node that is taking it over.
    pub is_redirected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undelivered {
    /// None of the requests has run.
    Unsent,
    /// Any of them may have.
    Unanswered,
}

pub trait Router: Send + Sync {
    /// Whether operations are tried on this node before they are carried anywhere.
    fn keeps_keys(&self) -> bool;
    /// The server of each key; `None` if it has none now.
    fn places(&self, keys: &mut dyn Iterator<Item = &[u8]>) -> Vec<Option<Place>>;
    /// The server that a cluster's redirection names.
    fn place_at(&self, endpoint: &[u8]) -> Option<Place>;
    /// The servers that hold keys; `None` if one of them is missing now.
    fn all_places(&self) -> Option<Vec<Place>>;
    /// Gives the replies to the first few requests, if not to all. The rest have not run.
    fn deliver(
        self: Arc<Self>,
        to: Place,
        parcel: Parcel,
    ) -> BoxFuture<Result<Vec<u8>, Undelivered>>;
}

enum Fate {
    Waiting {
        redirection: Option<Place>,
    },
    /// Which delivery's replies have its own, and where.
    Answered(usize, usize),
    Failed(Failure),
}

pub(crate) async fn answer_all(
    service: &Service,
    requests: &[Request<'_>],
    get_failure: &GetFailure,
) -> Vec<u8> {
    let router = service.router.get().expect("only a router's operations are passed on");
    let operations: Vec<_> = requests.iter().filter_map(Request::operation).collect();
    let first_fate = |operation: &&Operation<'_>| {
        if router.keeps_keys() || upstream::fits_memcached(&operation.key) {
            Fate::Waiting { redirection: None }
        } else {
            Fate::Failed(Failure::KeyTooLong)
        }
    };
    let mut trip = Trip {
        fates: operations.iter().map(first_fate).collect(),
        operations,
        replies: Vec::new(),
    };
    let mut give_up = Instant::now() + PATIENCE;
    while let waiting @ 1.. = trip.waiting().count() {
        trip.deliver_waiting(router).await;
        if trip.waiting().count() < waiting {
            give_up = Instant::now() + PATIENCE;
        } else if service.is_loading() {
            // The keys may be this node's, so the timeout starts when it has loaded them.
            sleep(RETRY_AFTER).await;
            give_up = Instant::now() + PATIENCE;
        } else if Instant::now() >= give_up {
            break;
        } else {
            sleep(RETRY_AFTER).await;
        }
    }
    let (mut out, mut fates, tally) = (Vec::new(), trip.fates.iter(), service.stats.local());
    out.reserve(trip.replies.iter().map(Vec::len).sum::<usize>() + 32 * requests.len());
    for request in requests {
        let Some(operation) = request.operation() else {
            request.answer_alone(&mut out);
            continue;
        };
        let outcome = match fates.next() {
            Some(&Fate::Answered(delivery, at)) => {
                upstream::decode(&mut &trip.replies[delivery][at..]).expect("it was whole").1
            }
            Some(&Fate::Failed(failure)) => failure.into(),
            _ => Failure::Unavailable.into(),
        };
        tally.count(operation, outcome.status);
        request.form.answer(operation, &outcome, get_failure, &mut out);
    }
    out
}

struct Trip<'a> {
    operations: Vec<&'a Operation<'a>>,
    fates: Vec<Fate>,
    replies: Vec<Vec<u8>>,
}

impl Trip<'_> {
    fn waiting(&self) -> impl Iterator<Item = (usize, Option<Place>)> {
        self.fates.iter().enumerate().filter_map(|(index, fate)| match fate {
            Fate::Waiting { redirection } => Some((index, *redirection)),
            _ => None,
        })
    }

    async fn deliver_waiting(&mut self, router: &Arc<dyn Router>) {
        let groups = self.group(router.as_ref());
        let deliveries = groups.iter().map(|(&(place, is_redirected), members)| {
            let mut requests = Vec::with_capacity(members.len() * 64);
            members
                .iter()
                .for_each(|&index| upstream::encode(self.operations[index], &mut requests));
            router.clone().deliver(place, Parcel { requests, count: members.len(), is_redirected })
        });
        let results = all(deliveries.collect()).await;
        for (members, result) in groups.into_values().zip(results) {
            members
                .iter()
                .for_each(|&index| self.fates[index] = Fate::Waiting { redirection: None });
            match result {
                Ok(replies) => self.take_replies(router.as_ref(), &members, replies),
                Err(Undelivered::Unsent) => {}
                // Only a read is safe to repeat.
                Err(Undelivered::Unanswered) => {
                    for index in members.into_iter().filter(|&at| !self.operations[at].is_fetch()) {
                        self.fates[index] = Fate::Failed(Failure::Unanswered);
                    }
                }
            }
        }
    }

    /// Operations on one key stay in order: they share a parcel, or else the later ones wait.
    fn group(&self, router: &dyn Router) -> BTreeMap<(Place, bool), Vec<usize>> {
        let key = |index: usize| &*self.operations[index].key;
        let places = router.places(&mut self.waiting().map(|(index, _)| key(index)));
        let (mut groups, mut redirected) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for ((index, redirection), place) in self.waiting().zip(places) {
            if let Some(place) = redirection.or(place).filter(|_| !redirected.contains(&key(index)))
            {
                groups.entry((place, redirection.is_some())).or_default().push(index);
                redirected.extend(redirection.map(|_| key(index)));
            }
        }
        groups
    }

    fn take_replies(&mut self, router: &dyn Router, members: &[usize], replies: Vec<u8>) {
        let mut rest = &replies[..];
        for &index in members {
            let at = replies.len() - rest.len();
            let Some((line, outcome)) = upstream::decode(&mut rest) else { break };
            self.fates[index] = if outcome.status == Status::Failed(Failure::Misplaced) {
                let mut words = line.rsplit(|&byte| byte == b' ');
                let endpoint = words.next().filter(|_| words.nth(1) == Some(b"ASK"));
                Fate::Waiting {
                    redirection: endpoint.and_then(|endpoint| router.place_at(endpoint)),
                }
            } else {
                Fate::Answered(self.replies.len(), at)
            };
        }
        self.replies.push(replies);
    }
}

impl Service {
    pub(crate) async fn flush_everywhere(self: Arc<Self>) -> Result<(), Failure> {
        let parcel =
            || Parcel { requests: b"flush_all\r\n".into(), count: 1, is_redirected: false };
        let give_up = Instant::now() + PATIENCE;
        let mut flushed = Vec::new();
        loop {
            let Some(router) = self.router.get() else {
                let reply = self.run_parcel(parcel()).await;
                return confirmation(reply.ok_or(Undelivered::Unanswered));
            };
            let mut failure = Failure::Unavailable;
            if let Some(mut places) = router.all_places() {
                places.retain(|place| !flushed.contains(place));
                let deliveries =
                    places.iter().map(|&place| router.clone().deliver(place, parcel()));
                let (results, expected) =
                    (all(deliveries.collect()).await, flushed.len() + places.len());
                for (place, result) in places.into_iter().zip(results) {
                    match confirmation(result) {
                        Ok(()) => flushed.push(place),
                        Err(cause) => failure = cause,
                    }
                }
                if flushed.len() == expected {
                    return Ok(());
                }
            }
            if Instant::now() >= give_up {
                return Err(failure);
            }
            sleep(RETRY_AFTER).await;
        }
    }
}

fn confirmation(result: Result<Vec<u8>, Undelivered>) -> Result<(), Failure> {
    let reply = result.map_err(|_| Failure::Unanswered)?;
    match upstream::decode(&mut &reply[..]).map(|(_, outcome)| outcome.status) {
        Some(Status::Done) => Ok(()),
        Some(Status::Failed(failure)) => Err(failure),
        _ => Err(Failure::Unavailable),
    }
}

/// Awaits the futures together.
async fn all<T>(mut futures: Vec<BoxFuture<T>>) -> Vec<T> {
    let mut results: Vec<_> = futures.iter().map(|_| None).collect();
    poll_fn(|task| {
        for (future, result) in futures.iter_mut().zip(&mut results) {
            if result.is_none()
                && let Poll::Ready(done) = future.as_mut().poll(task)
            {
                *result = Some(done);
            }
        }
        if results.iter().all(Option::is_some) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    results.into_iter().flatten().collect()
}
