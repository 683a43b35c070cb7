//! Keeps a node from being opened to the network by accident.

use anyhow::{Context, Result, ensure};
use sortie_config::{SECRET_VARIABLE, Settings};
use sortie_host::Host;

/// Runs before any port is bound.
pub async fn check(host: &Host, settings: &Settings) -> Result<()> {
    for (flag, address) in [("--listen", &settings.listen), ("--http-listen", &settings.http_listen)] {
        ensure!(
            is_loopback(host, flag, address).await? || settings.allow_anonymous,
            "{flag} {address} would let in anyone who can reach this machine, since there are no logins; \
             add --allow-anonymous if the network is trusted, or listen on 127.0.0.1"
        );
    }
    let address = &settings.peer_listen;
    ensure!(
        is_loopback(host, "--peer-listen", address).await? || settings.cluster_secret.is_some(),
        "--peer-listen {address} is beyond loopback, so the nodes need a shared secret; \
         give each the same long random text in {SECRET_VARIABLE} or --cluster-secret-file"
    );
    Ok(())
}

async fn is_loopback(host: &Host, flag: &str, address: &str) -> Result<bool> {
    let found = host.resolve(address).await.with_context(|| format!("{flag} {address} must name this machine"))?;
    Ok(found.iter().all(|each| each.ip().to_canonical().is_loopback()))
}
