//! The macros with which an op's file declares it.

/// A struct of settings with C's fields, in which zero means the default.
macro_rules! desc {
    ($(#[$doc:meta])* $name:ident: $raw:ident { $($field:ident: $type:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl $crate::lower::Lower for $name {
            type Raw = *const $crate::sys::$raw;
            fn lower(&self, held: &mut $crate::lower::Held) -> Self::Raw {
                let raw = $crate::lower::sized!($raw { $($field: self.$field.lower(held)),* });
                held.keep(raw)
            }
        }
    };
}

/// An op's arguments. A field that the op writes must be a `TensorMut`.
macro_rules! op {
    (
        $(#[$doc:meta])* $name:ident<$s:lifetime>: $raw:ident,
        needs { $($needed:ident: $needed_type:ty),* $(,)? }
        takes { $($optional:ident: $optional_type:ty),* $(,)? }
        $(runs { $query:ident, $run:ident })?
        $(shards { $sharded_query:ident, $sharded_run:ident })?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[must_use = "an op does nothing until a queue runs it"]
        pub struct $name<$s> {
            $($needed: $needed_type,)*
            $($optional: Option<$optional_type>,)*
        }

        impl<$s> $name<$s> {
            #[allow(clippy::too_many_arguments)]
            pub fn new($($needed: impl Into<$needed_type>),*) -> Self {
                Self { $($needed: $needed.into(),)* $($optional: None,)* }
            }

            $(pub fn $optional(self, $optional: impl Into<$optional_type>) -> Self {
                Self { $optional: Some($optional.into()), ..self }
            })*
        }

        impl<$s> super::entries::Args<$s> for $name<$s> {
            type Raw = $crate::sys::$raw;
            fn args(&self, held: &mut $crate::lower::Held) -> Self::Raw {
                use $crate::lower::Lower;
                $crate::lower::sized!($raw {
                    $($needed: self.$needed.lower(held),)*
                    $($optional: self.$optional.lower(held),)*
                })
            }
        }

        $(impl<$s> super::Op<$s> for $name<$s> {}
        impl<$s> super::entries::Whole<$s> for $name<$s> {
            const QUERY: super::entries::Query<Self::Raw> = $crate::sys::$query;
            const RUN: super::entries::Run<Self::Raw> = $crate::sys::$run;
        })?

        $(impl<$s> super::ShardedOp<$s> for $name<$s> {}
        impl<$s> super::entries::Sharded<$s> for $name<$s> {
            const QUERY: super::entries::ShardedQuery<Self::Raw> = $crate::sys::$sharded_query;
            const RUN: super::entries::ShardedRun<Self::Raw> = $crate::sys::$sharded_run;
        })?
    };
}

/// Methods of `Queue` for entries that take their arguments one by one, and then a stream.
macro_rules! methods {
    ($s:lifetime; $($(#[$doc:meta])* $name:ident = $entry:ident($($argument:ident: $type:ty),*);)*) => {
        impl<$s> $crate::Queue<$s, '_> {
            $($(#[$doc])*
            pub fn $name(&self, $($argument: impl Into<$type>),*) -> $crate::Result {
                use $crate::lower::Lower;
                let mut held = $crate::lower::Held::default();
                $(let $argument: $type = $argument.into();)*
                // SAFETY: the arguments outlive the call, and their tensors belong to this scope.
                $crate::error::check(unsafe {
                    $crate::sys::$entry($($argument.lower(&mut held),)* self.raw())
                })
            })*
        }
    };
}
