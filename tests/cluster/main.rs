//! Real `sortie` processes on loopback, driven by librdkafka and by other languages' clients.
#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "tests are not on the server's path")]

mod bad_input;
mod bench;
mod clients;
mod connect;
mod consumer_protocol;
mod failures;
mod faults;
mod floods;
mod groups;
mod harness;
mod inspect;
mod lifecycle;
mod overload;
mod refusals;
mod repair;
mod streams;
mod timestamps;
mod tools;
mod transactions;
