//! The signs that a shape's advice is based on. docs/commands.md has the table of their codes.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    // For a leak
    LibraryLeak,
    MostlyTtl,
    SomeTtl,
    DisposableName,
    ShortLivedName,
    PastWindow,
    LongIdle,
    Recreated,
    // Against a leak
    LibraryKeep,
    Persisted,
    PermanentName,
    Index,
    MixedNames,
    FutureWindow,
    InUse,
    FewTtls,
    FewPersistent,
    UnreadFieldTtls,
    UnreadObservations,
}

impl Sign {
    pub const ALL: [Self; 19] = [
        Self::LibraryLeak,
        Self::MostlyTtl,
        Self::SomeTtl,
        Self::DisposableName,
        Self::ShortLivedName,
        Self::PastWindow,
        Self::LongIdle,
        Self::Recreated,
        Self::LibraryKeep,
        Self::Persisted,
        Self::PermanentName,
        Self::Index,
        Self::MixedNames,
        Self::FutureWindow,
        Self::InUse,
        Self::FewTtls,
        Self::FewPersistent,
        Self::UnreadFieldTtls,
        Self::UnreadObservations,
    ];

    pub fn code(self) -> &'static str {
        match self {
            Self::LibraryLeak => "library-leak",
            Self::MostlyTtl => "mostly-ttl",
            Self::SomeTtl => "some-ttl",
            Self::DisposableName => "disposable-name",
            Self::ShortLivedName => "short-lived-name",
            Self::PastWindow => "past-window",
            Self::LongIdle => "long-idle",
            Self::Recreated => "recreated",
            Self::LibraryKeep => "library-keep",
            Self::Persisted => "persisted",
            Self::PermanentName => "permanent-name",
            Self::Index => "index",
            Self::MixedNames => "mixed-names",
            Self::FutureWindow => "future-window",
            Self::InUse => "in-use",
            Self::FewTtls => "few-ttls",
            Self::FewPersistent => "few-persistent",
            Self::UnreadFieldTtls => "unread-field-ttls",
            Self::UnreadObservations => "unread-observations",
        }
    }

    pub fn is_against_leak(self) -> bool {
        self >= Self::LibraryKeep
    }
}
