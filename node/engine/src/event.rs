//! What an edit did to its key.

bitflags::bitflags! {
    /// The classes of keyspace events, which `notify-keyspace-events` selects.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Class: u32 {
        const GENERIC = 1;
        const STRING = 1 << 1;
        const LIST = 1 << 2;
        const SET = 1 << 3;
        const HASH = 1 << 4;
        const SORTED_SET = 1 << 5;
        const STREAM = 1 << 6;
        const EXPIRED = 1 << 7;
        const EVICTED = 1 << 8;
        const NEW = 1 << 9;
        const MISS = 1 << 10;
        const OVERWRITTEN = 1 << 11;
        const TYPE_CHANGED = 1 << 12;
        /// These two are accepted so that a Redis's setting is, but no command here has them.
        const MODULE = 1 << 13;
        const ARRAY = 1 << 14;
        /// What `A` stands for: the classes from `GENERIC` to `EVICTED`, and the two above.
        const USUAL = 0x1ff | Self::MODULE.bits() | Self::ARRAY.bits();
        /// The channels that events are published on.
        const BY_KEY = 1 << 15;
        const BY_EVENT = 1 << 16;
        const FIELDS_BY_KEY = 1 << 17;
        const FIELDS_BY_EVENT = 1 << 18;
        const BY_FIELD = 1 << 19;
        const FIELDS_BY_EVENT_AND_KEY = 1 << 20;
        /// The four above.
        const WITH_FIELDS = 0xf << 17;
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Event {
    pub class: Class,
    pub name: &'static str,
}

impl Event {
    pub const DEL: &Self = &Self::new(Class::GENERIC, "del");
    pub const EXPIRE: &Self = &Self::new(Class::GENERIC, "expire");
    pub const PERSIST: &Self = &Self::new(Class::GENERIC, "persist");
    pub const EXPIRED: &Self = &Self::new(Class::EXPIRED, "expired");
    pub const FIELDS_EXPIRED: &Self = &Self::new(Class::HASH, "hexpired");
    pub const NEW: &Self = &Self::new(Class::NEW, "new");
    pub const MISS: &Self = &Self::new(Class::MISS, "keymiss");
    pub const OVERWRITTEN: &Self = &Self::new(Class::OVERWRITTEN, "overwritten");
    pub const TYPE_CHANGED: &Self = &Self::new(Class::TYPE_CHANGED, "type_changed");

    pub const fn new(class: Class, name: &'static str) -> Self {
        Self { class, name }
    }

    /// Whether the server brings it about, and no client's command.
    pub(crate) fn is_unasked(&self) -> bool {
        self.class.intersects(Class::EXPIRED | Class::EVICTED) || self == Self::FIELDS_EXPIRED
    }
}

/// The result of an edit. The write path adds the events for a key that is new, overwritten, or
/// left without elements.
#[derive(Clone, Copy)]
#[must_use]
pub struct Change {
    pub(crate) changed: bool,
    pub invalidates: bool,
    /// How many changes this counts as, towards the `save` schedule.
    pub(crate) weight: u32,
    pub(crate) events: [Option<&'static Event>; 3],
}

impl Change {
    /// The key is as it was.
    pub const NONE: Self =
        Self { changed: false, invalidates: false, weight: 0, events: [None; 3] };
    /// The key changed, and no event says so.
    pub const SILENT: Self =
        Self { changed: true, invalidates: true, weight: 1, events: [None; 3] };

    #[inline]
    pub const fn event(event: &'static Event) -> Self {
        Self { events: [Some(event), None, None], ..Self::SILENT }
    }

    #[inline]
    pub const fn when(changed: bool, event: &'static Event) -> Self {
        if changed { Self::event(event) } else { Self::NONE }
    }

    /// A change to `elements` elements; none if that is zero.
    #[inline]
    pub fn of(elements: usize, event: &'static Event) -> Self {
        Self { weight: elements.try_into().unwrap_or(u32::MAX), ..Self::when(elements > 0, event) }
    }

    /// Adds an event, of at most three.
    #[inline]
    pub fn then(mut self, event: &'static Event) -> Self {
        if !self.changed {
            return Self::event(event);
        }
        *self.events.iter_mut().find(|slot| slot.is_none()).expect("at most three events") =
            Some(event);
        self
    }

    #[inline]
    pub fn then_if(self, happened: bool, event: &'static Event) -> Self {
        if happened { self.then(event) } else { self }
    }

    /// For a step of a change that is counted elsewhere.
    #[inline]
    pub const fn uncounted(self) -> Self {
        Self { weight: 0, ..self }
    }

    /// For changes, such as XACK's, that neither abort a WATCH nor invalidate cached copies.
    #[inline]
    pub const fn keep_watchers(self) -> Self {
        Self { invalidates: false, ..self }
    }
}
