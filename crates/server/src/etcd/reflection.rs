//! gRPC's reflection, by which tools such as `grpcurl` learn the API. The services are described from the table of
//! methods. Their messages have etcd's fields and numbers, under names of their own.

use std::sync::LazyLock;

use hedgerow_etcd::proto::reflection_request::Request;
use hedgerow_etcd::proto::reflection_response::{Extensions, Failure, Files, Response, Services};
use hedgerow_etcd::proto::{Named, ReflectionRequest, ReflectionResponse};
use hedgerow_etcd::{Code, Error};
use prost::Message;
use prost_reflect::prost_types::{
    FileDescriptorProto, MethodDescriptorProto, ServiceDescriptorProto,
};
use prost_reflect::{DescriptorPool, FileDescriptor};

use super::methods::{METHODS, Method, Service};
use super::requests::Requests;
use super::responses::Replies;

/// The messages, and a file for each service.
static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let mut pool = DescriptorPool::decode(hedgerow_etcd::SCHEMA).expect("it was compiled");
    let files = METHODS.chunk_by(|a, b| a.group == b.group).map(describe_service);
    pool.add_file_descriptor_protos(files).expect("the methods name only the schema's messages");
    pool
});

fn describe_service(methods: &[Method]) -> FileDescriptorProto {
    let describe = |method: &Method| MethodDescriptorProto {
        name: Some(method.name.into()),
        input_type: Some(format!(".{}", method.request)),
        output_type: Some(format!(".{}", method.response)),
        client_streaming: Some(
            matches!(method.service, Service::Stream(it) if it.is_bidirectional()),
        ),
        server_streaming: Some(matches!(method.service, Service::Stream(_))),
        options: None,
    };
    let (package, name) = methods[0].group.rsplit_once('.').expect("each service is in a package");
    let method = methods.iter().map(describe).collect();
    FileDescriptorProto {
        name: Some(format!("{}.proto", methods[0].group)),
        package: Some(package.into()),
        dependency: vec!["etcd.proto".into()],
        service: vec![ServiceDescriptorProto { name: Some(name.into()), method, options: None }],
        syntax: Some("proto3".into()),
        ..Default::default()
    }
}

/// A method or a field is in the file of what has it.
fn file_with(symbol: &str) -> Option<FileDescriptor> {
    let find = |name: &str| {
        (POOL.get_service_by_name(name).map(|it| it.parent_file()))
            .or_else(|| POOL.get_message_by_name(name).map(|it| it.parent_file()))
            .or_else(|| POOL.get_enum_by_name(name).map(|it| it.parent_file()))
    };
    find(symbol).or_else(|| find(symbol.rsplit_once('.')?.0))
}

fn answer(request: &Request) -> Option<Response> {
    let with_imports = |file: FileDescriptor| {
        let files = [file.clone()].into_iter().chain(file.dependencies());
        let file_descriptor_proto = files.map(|it| it.encode_to_vec().into()).collect();
        Response::FileDescriptorResponse(Files { file_descriptor_proto })
    };
    match request {
        Request::FileByFilename(name) => POOL.get_file_by_name(name).map(with_imports),
        Request::FileContainingSymbol(symbol) => file_with(symbol).map(with_imports),
        Request::FileContainingExtension(_) => None,
        Request::AllExtensionNumbersOfType(name) => POOL.get_message_by_name(name).map(|_| {
            Response::AllExtensionNumbersResponse(Extensions { base_type_name: name.clone() })
        }),
        Request::ListServices(_) => {
            let service = POOL.services().map(|it| Named { name: it.full_name().into() }).collect();
            Some(Response::ListServicesResponse(Services { service }))
        }
    }
}

pub(super) async fn reflect(mut requests: Requests, replies: &Replies) -> Result<(), Error> {
    while let Some(request) = requests.next().await? {
        let request = ReflectionRequest::decode(request)?;
        let unknown =
            Failure { error_code: Code::NOT_FOUND.0.into(), error_message: "not found".into() };
        let response = request.request.as_ref().and_then(answer);
        let response = ReflectionResponse {
            valid_host: request.host.clone(),
            original_request: Some(request),
            response: Some(response.unwrap_or(Response::ErrorResponse(unknown))),
        };
        replies.send(response.encode_to_vec()).await?;
    }
    Ok(())
}
