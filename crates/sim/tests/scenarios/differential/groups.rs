//! Requests that manage groups. `--group` names the group where items are something else.

use sortie_client::Error;
use sortie_protocol::StrBytes;
use sortie_protocol::messages::*;
use sortie_protocol::wire::Request;

use super::answer::{Answer, nullable, verdict, word};
use super::call::{Call, text};
use super::members::show_assignment;
use super::session::Session;

pub fn group(call: &Call) -> GroupId {
    GroupId(call.flag::<String>("group").expect("--group is given").into())
}

pub fn instance(call: &Call) -> Option<StrBytes> {
    call.flag::<String>("instance").map(StrBytes::from)
}

pub fn groups(call: &Call) -> Vec<GroupId> {
    call.names().map(|name| GroupId(text(name))).collect()
}

pub async fn send<R: Request>(session: &Session, call: &Call, request: &R) -> Result<R::Response, Error> {
    session.send_to(session.coordinator().await, call, request).await
}

/// Asks every node, as an admin client does. `--states` and `--types` are the filters.
pub async fn list_all(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let filter = |name| call.flags::<String>(name).into_iter().map(StrBytes::from).collect();
    let request = ListGroupsRequest::default().with_states_filter(filter("states")).with_types_filter(filter("types"));
    let mut verdicts = Vec::new();
    for node in session.nodes() {
        let response = session.send_to(node, call, &request).await?;
        verdicts.push(verdict(response.error_code));
        for it in response.groups.iter().filter(|it| call.shows(&it.group_id)) {
            let [name, protocol, state, kind] =
                [&it.group_id.0, &it.protocol_type, &it.group_state, &it.group_type].map(|it| word(it));
            out.say(format!("{name}: protocol={protocol} state={state} type={kind}"));
        }
    }
    out.say(verdicts.join(" "));
    Ok(())
}

/// `GROUP`
pub async fn describe(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = DescribeGroupsRequest::default().with_include_authorized_operations(call.has("operations"));
    for group in send(session, call, &request.with_groups(groups(call))).await?.groups {
        let [name, state, kind, protocol] =
            [&group.group_id.0, &group.group_state, &group.protocol_type, &group.protocol_data].map(|it| word(it));
        out.outcome(&name, group.error_code, &group.error_message);
        out.say(format!(
            "{name}: state={state} protocol={kind}/{protocol} operations={:#x}",
            group.authorized_operations
        ));
        for it in &group.members {
            let (member, instance) =
                (session.members.name_of(&it.member_id), nullable(it.group_instance_id.as_deref()));
            let is_address = it.client_host.strip_prefix('/').is_some_and(|ip| ip.parse::<std::net::IpAddr>().is_ok());
            let host = if is_address { "/IP" } else { &it.client_host };
            let (client, metadata) = (word(&it.client_id), it.member_metadata.len());
            let assignment = show_assignment(&it.member_assignment);
            out.say(format!(
                "{name}: {member} instance={instance} client={client} host={host} metadata={metadata}B gets={assignment}"
            ));
        }
    }
    Ok(())
}

/// `GROUP`
pub async fn delete(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    for it in send(session, call, &DeleteGroupsRequest::default().with_groups_names(groups(call))).await?.results {
        out.outcome(word(&it.group_id), it.error_code, &it.error_message);
    }
    Ok(())
}
