//! Requests about settings. An item starts with a resource, such as `topic:a`, `broker:1`, or `broker:` for all.

use sortie_client::Error;
use sortie_protocol::StrBytes;
use sortie_protocol::messages::describe_configs_request::DescribeConfigsResource;
use sortie_protocol::messages::*;

use super::answer::{Answer, list, nullable, verdict, word};
use super::call::{Call, number, pairs, text, text_or_null};
use super::session::Session;

const TYPES: [(&str, i8); 5] = [("topic", 2), ("broker", 4), ("logger", 8), ("metrics", 16), ("group", 32)];
const SOURCES: [&str; 9] = ["unknown", "topic", "broker", "cluster", "static", "default", "logger", "metrics", "group"];
const VALUE_TYPES: [&str; 10] =
    ["unknown", "boolean", "string", "int", "short", "long", "double", "list", "class", "password"];

pub fn source(number: i8) -> String {
    format!("from={}", SOURCES[number as usize])
}

fn resource_type(word: &str) -> i8 {
    TYPES.iter().find(|it| it.0 == word).map_or_else(|| number(word), |it| it.1)
}

fn resource(word: &str) -> (i8, StrBytes) {
    let (kind, name) = word.split_once(':').unwrap();
    (resource_type(kind), text(name))
}

fn shown(kind: i8, name: &str) -> String {
    let kind = TYPES.iter().find(|it| it.1 == kind).map_or(kind.to_string(), |it| it.0.into());
    format!("{kind}:{}", word(name))
}

fn wanted(word: &str, keys: Option<Vec<StrBytes>>) -> DescribeConfigsResource {
    let (kind, name) = resource(word);
    DescribeConfigsResource::default().with_resource_type(kind).with_resource_name(name).with_configuration_keys(keys)
}

/// `RESOURCE [SETTING]...`. `--no-keys` sends an empty list for null. `--own` shows only what was set on the resource.
pub async fn describe(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let resources = call.items.iter().map(|item| {
        let keys = item[1..].iter().map(|key| text(key));
        wanted(&item[0], (item.len() > 1 || call.has("no-keys")).then(|| keys.collect()))
    });
    let request = DescribeConfigsRequest::default()
        .with_resources(resources.collect())
        .with_include_synonyms(call.has("synonyms"))
        .with_include_documentation(call.has("documentation"));
    for result in session.send(call, &request).await?.results {
        let resource = shown(result.resource_type, &result.resource_name);
        out.outcome(&resource, result.error_code, &result.error_message);
        if call.has("count") {
            out.say(format!("{resource} has {} settings", result.configs.len()));
            continue;
        }
        for it in result.configs.iter().filter(|it| !call.has("own") || [1, 2, 8].contains(&it.config_source)) {
            let (value, kind) = (nullable(it.value.as_deref()), VALUE_TYPES[it.config_type as usize]);
            let mut line = format!("{resource} {}={value} {} type={kind}", &*it.name, source(it.config_source));
            let is_documented = it.documentation.as_ref().is_some_and(|text| !text.is_empty());
            let marks = [(it.read_only, " read-only"), (it.is_sensitive, " sensitive"), (is_documented, " documented")];
            line.extend(marks.iter().filter(|mark| mark.0).map(|mark| mark.1));
            if !it.synonyms.is_empty() {
                let synonyms = it.synonyms.iter().map(|it| {
                    format!("{}:{}={}", SOURCES[it.source as usize], &*it.name, nullable(it.value.as_deref()))
                });
                line += &format!(" synonyms={}", list(synonyms));
            }
            out.say(line);
        }
    }
    Ok(())
}

pub async fn value_at(session: &Session, node: i32, resource: &str, name: &str) -> Result<Option<String>, Error> {
    let request = DescribeConfigsRequest::default().with_resources(vec![wanted(resource, Some(vec![text(name)]))]);
    let result = session.connect(node).await?.call(&request).await?.results.remove(0);
    Ok(result.configs.first().and_then(|config| config.value.as_ref()).map(StrBytes::to_string))
}

/// `RESOURCE [SETTING=VALUE]...`
pub async fn replace(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    use alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = |(name, value)| AlterableConfig::default().with_name(text(name)).with_value(text_or_null(value));
    let resources = call.items.iter().map(|item| {
        let ((kind, name), configs) = (resource(&item[0]), pairs(&item[1..]).map(config).collect());
        AlterConfigsResource::default().with_resource_type(kind).with_resource_name(name).with_configs(configs)
    });
    let request =
        AlterConfigsRequest::default().with_resources(resources.collect()).with_validate_only(call.has("validate"));
    for it in session.send(call, &request).await?.responses {
        out.outcome(shown(it.resource_type, &it.resource_name), it.error_code, &it.error_message);
    }
    Ok(())
}

/// `RESOURCE [EDIT]...`, where `a=1` sets, `a!=` deletes, `a+=1` appends, `a-=1` subtracts and `a?=1` is no operation.
pub fn edits(items: &[Vec<String>]) -> IncrementalAlterConfigsRequest {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = |(name, value): (&str, &str)| {
        let mut marked =
            (1..).zip(['!', '+', '-', '?']).filter_map(|(code, mark)| Some((code, name.strip_suffix(mark)?)));
        let (operation, name) = marked.next().unwrap_or((0, name));
        let value = text_or_null(value).filter(|value| operation != 1 || !value.is_empty());
        AlterableConfig::default().with_name(text(name)).with_config_operation(operation).with_value(value)
    };
    let resources = items.iter().map(|item| {
        let ((kind, name), configs) = (resource(&item[0]), pairs(&item[1..]).map(config).collect());
        AlterConfigsResource::default().with_resource_type(kind).with_resource_name(name).with_configs(configs)
    });
    IncrementalAlterConfigsRequest::default().with_resources(resources.collect())
}

pub async fn edit(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = edits(&call.items).with_validate_only(call.has("validate"));
    for it in session.send(call, &request).await?.responses {
        out.outcome(shown(it.resource_type, &it.resource_name), it.error_code, &it.error_message);
    }
    Ok(())
}

/// `RESOURCE SETTING VALUE...`: sets each value in turn and reads it back, and at last deletes the setting.
pub async fn try_values(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let [resource, name, values @ ..] = &call.items[0][..] else { panic!("TryValues needs a resource and a setting") };
    let request = |edit| edits(&[vec![resource.clone(), edit]]);
    for value in values {
        let result = session.send(call, &request(format!("{name}={value}"))).await?.responses.remove(0);
        if result.error_code != 0 {
            out.outcome(word(value), result.error_code, &result.error_message);
            continue;
        }
        session.barrier().await;
        let read = value_at(session, 1, resource, name).await?;
        let read =
            if read.as_ref() == Some(value) { String::new() } else { format!(", as {}", nullable(read.as_deref())) };
        out.say(format!("{}: ok{read}", word(value)));
    }
    let deleted = session.send(call, &request(format!("{name}!="))).await?.responses.remove(0);
    if deleted.error_code != 0 {
        out.outcome("deleting it", deleted.error_code, &deleted.error_message);
    }
    session.barrier().await;
    Ok(())
}

/// `TYPE`. `--only` applies to the names of topics.
pub async fn list_resources(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = ListConfigResourcesRequest::default().with_resource_types(call.names().map(resource_type).collect());
    let response = session.send(call, &request).await?;
    out.say(verdict(response.error_code));
    for it in response.config_resources.iter().filter(|it| it.resource_type != 2 || call.shows(&it.resource_name)) {
        out.say(shown(it.resource_type, &it.resource_name));
    }
    Ok(())
}
