use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use hedgerow_net::{Authority, KeyPair, NetError, Principal};

use super::{
    ADMINISTRATOR, AUTHORITY, CLUSTER_FILE, Engine, MEMBER, MEMBER_FILE, Member, Settings,
};
use crate::Error;

const PUBLIC: u32 = 0o644;
const PRIVATE: u32 = 0o600;

/// Writes a new cluster's settings and keys into `directory`, which must be empty or missing.
///
/// Each member gets a self-contained `directory/NAME/` to copy to its machine. The authority's
/// and the administrator's keys stay in `directory`.
pub fn init(directory: impl AsRef<Path>, members: &[Member], engine: Engine) -> Result<(), Error> {
    let root = directory.as_ref();
    Member::check_list(members).map_err(Error::Settings)?;
    fs::create_dir_all(root).map_err(Error::file("create", root))?;
    if fs::read_dir(root).map_err(Error::file("list", root))?.next().is_some() {
        return Err(Error::Settings(format!("{} is not empty", root.display())));
    }

    let failed = |cause: NetError| Error::Settings(cause.to_string());
    let settings = Settings::new(rand::random(), engine, members.to_vec());
    let authority = Authority::generate().map_err(failed)?;
    let authority_keys = authority.key_pair();
    for member in members {
        let home = &root.join(member.name());
        fs::create_dir(home).map_err(Error::file("create", home))?;
        write_keys(
            home,
            MEMBER,
            &authority.issue(Principal::Member(member.name())).map_err(failed)?,
        )?;
        write(&home.join(AUTHORITY).with_extension("crt"), &authority_keys.certificate, PUBLIC)?;
        write(&home.join(MEMBER_FILE), &settings.for_member(member).to_string(), PUBLIC)?;
        sync(home)?;
    }
    write_keys(root, AUTHORITY, &authority_keys)?;
    write_keys(root, ADMINISTRATOR, &authority.issue(Principal::Administrator).map_err(failed)?)?;
    write(&root.join(CLUSTER_FILE), &settings.to_string(), PUBLIC)?;
    sync(root)?;
    sync(&root.join(".."))
}

fn write_keys(directory: &Path, stem: &str, keys: &KeyPair) -> Result<(), Error> {
    write(&directory.join(stem).with_extension("crt"), &keys.certificate, PUBLIC)?;
    write(&directory.join(stem).with_extension("key"), &keys.key, PRIVATE)
}

fn write(path: &Path, text: &str, mode: u32) -> Result<(), Error> {
    let file = File::options().write(true).create_new(true).mode(mode).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
        .map_err(Error::file("write", path))
}

fn sync(directory: &Path) -> Result<(), Error> {
    File::open(directory).and_then(|open| open.sync_all()).map_err(Error::file("sync", directory))
}
