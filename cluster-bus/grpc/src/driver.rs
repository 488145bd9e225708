//! The loop that feeds the state machine and carries out what it says.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use keelkv_control::{
    Control, Input, Lookup, Millis, Output, Request, RequestId, Settings, View, WriteId, encode,
};
use keelkv_proto::ControlFrame;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::files::Writer;
use crate::link::Links;
use crate::service::{self, Handoff, Service};
use crate::transport::Transport;
use crate::{DataPlane, Reply, Traffic};

/// How often the published view takes up gossiped offsets.
const REFRESH: Millis = 1_000;

pub(crate) enum Event {
    Request(Request, oneshot::Sender<Reply>),
    Configure(Settings),
    PublishView(oneshot::Sender<u64>),
    Lookup(Lookup),
    Synced(WriteId),
    Nudge,
}

pub(crate) struct Driver {
    control: Control,
    data: Arc<dyn DataPlane>,
    disk: Writer,
    links: Links<ControlFrame>,
    transport: Arc<Transport>,
    traffic: Arc<Traffic>,
    views: watch::Sender<Arc<View>>,
    waiting: HashMap<RequestId, oneshot::Sender<Reply>>,
    last_request: RequestId,
    outputs: Vec<Output>,
    lease_until: Option<Millis>,
    directive: u64,
}

impl Driver {
    pub fn new(
        control: Control,
        data: Arc<dyn DataPlane>,
        disk: Writer,
        views: watch::Sender<Arc<View>>,
        transport: Arc<Transport>,
        traffic: Arc<Traffic>,
        runtime: &Handle,
    ) -> Self {
        Self {
            control,
            data,
            disk,
            links: Links::new(transport.clone(), traffic.clone(), runtime.clone()),
            transport,
            traffic,
            views,
            waiting: HashMap::new(),
            last_request: 0,
            outputs: Vec::new(),
            lease_until: None,
            directive: 0,
        }
    }

    pub async fn run(
        mut self,
        listeners: Vec<std::net::TcpListener>,
        side: Handoff,
        mut events: mpsc::UnboundedReceiver<Event>,
    ) {
        let (to_inbox, mut inbox) = mpsc::channel(1024);
        let (control, accepted) = mpsc::channel(64);
        tokio::spawn(service::serve(Service::Control(to_inbox, self.traffic.clone()), accepted));
        for listener in listeners {
            let listener = tokio::net::TcpListener::from_std(listener).expect("a runtime with I/O");
            tokio::spawn(service::listen(
                listener,
                self.transport.clone(),
                [control.clone(), side.clone()],
            ));
        }
        let (mut published, mut refresh_at) = (self.control.view_version(), 0);
        let mut timer = std::pin::pin!(tokio::time::sleep(Duration::ZERO));
        loop {
            let input = tokio::select! {
                biased;
                () = &mut timer => self.tick(),
                Some(event) = events.recv() => self.input(event),
                Some(message) = inbox.recv() => message,
            };
            let ticked = matches!(input, Input::Tick(_));
            self.step(input);
            // Whatever else has arrived shares one view and one flush.
            for _ in 0..inbox.len().min(64) {
                inbox.try_recv().into_iter().for_each(|message| self.step(message));
            }

            let now = self.data.now();
            let version = self.control.view_version();
            let changed = version != published;
            if changed || now >= refresh_at {
                (published, refresh_at) = (version, now + REFRESH);
                self.publish(changed);
            }
            self.carry_out();
            let wake =
                Instant::now() + Duration::from_millis(self.control.wake_at().saturating_sub(now));
            if ticked || wake + Duration::from_millis(2) < timer.deadline() {
                timer.as_mut().reset(wake);
            }
        }
    }

    fn tick(&self) -> Input {
        let mut report = self.data.report();
        report.iter_mut().for_each(|report| report.sick |= self.disk.is_failing());
        Input::Tick(report)
    }

    fn input(&mut self, event: Event) -> Input {
        match event {
            Event::Request(request, reply) => {
                self.last_request += 1;
                self.waiting.insert(self.last_request, reply);
                Input::Request(self.last_request, request)
            }
            Event::Configure(settings) => Input::Configure(settings),
            Event::PublishView(reply) => {
                self.publish(true);
                let _ = reply.send(self.views.borrow().number);
                self.tick()
            }
            Event::Lookup(lookup) => Input::Lookup(lookup),
            Event::Synced(write) => Input::Synced(write),
            Event::Nudge => self.tick(),
        }
    }

    fn step(&mut self, input: Input) {
        self.control.step(self.data.now(), input, &mut self.outputs);
        let (lease_until, directive) = (self.control.lease_until(), self.control.directive());
        if self.lease_until.replace(lease_until) != Some(lease_until) {
            self.data.set_lease(lease_until);
        }
        if std::mem::replace(&mut self.directive, directive.number) != directive.number {
            self.data.direct(directive);
        }
    }

    fn publish(&mut self, wake: bool) {
        let earlier = self.views.borrow().clone();
        let mut view = self.control.view(Some(&earlier));
        if view.me != earlier.me {
            self.disk.rename_node(view.me);
        }
        if !wake {
            view.number = earlier.number;
        }
        self.views.send_if_modified(|current| {
            *current = Arc::new(view);
            wake
        });
    }

    fn carry_out(&mut self) {
        for output in self.outputs.drain(..) {
            match output {
                Output::Send(address, envelope) => {
                    self.links.send(address, [ControlFrame { envelope: encode(&envelope).into() }]);
                }
                Output::Write(write) => self.disk.write(write),
                Output::Reply(id, result) => {
                    if let Some(reply) = self.waiting.remove(&id) {
                        let _ = reply.send((result, self.views.borrow().number));
                    }
                }
            }
        }
    }
}
