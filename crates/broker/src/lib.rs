//! Client connections and a handler for each request.
