//! A thin Kafka client.
