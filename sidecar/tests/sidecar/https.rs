use std::sync::Arc;

use linkmap_tests::{
    assert_contains,
    http::Exporter,
    process::{Process, fails, succeeds},
    write,
};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};

use crate::{Rig, mesh, once};

fn params(name: &str, is_ca: bool) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
    params
}

/// Gives the server a new key, and returns its certificate as PEM.
fn certify(exporter: &Exporter, params: &CertificateParams, issuer: Option<&Issuer<KeyPair>>) -> String {
    let key = KeyPair::generate().unwrap();
    let certificate =
        issuer.map_or_else(|| params.self_signed(&key), |issuer| params.signed_by(&key, issuer)).unwrap();
    #[expect(deprecated, reason = "the provider that the sidecar uses")]
    let builder = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    exporter.use_tls(builder.with_single_cert(vec![certificate.der().clone()], key).unwrap());
    certificate.pem()
}

fn trusting(rig: &Rig, pem: &str) -> std::process::Command {
    write(rig.path("tls.crt"), pem);
    let mut command = once(rig.exporter.port);
    command.arg("-cert").arg(rig.path("tls.crt"));
    command
}

#[test]
fn the_servers_own_certificate_is_trusted_but_still_checked() {
    let rig = Rig::new();
    for is_ca in [false, true] {
        let good = params("127.0.0.1", is_ca);
        let pem = certify(&rig.exporter, &good, None);
        assert_contains(succeeds(&mut trusting(&rig, &pem)), "mesh-size=2");
        succeeds(&mut trusting(&rig, &format!("\u{feff}{}", pem.replace('\n', "\r\n"))));

        certify(&rig.exporter, &good, None);
        assert_contains(fails(&mut trusting(&rig, &pem)), "TLS failed");

        let pem = certify(&rig.exporter, &params("localhost", is_ca), None);
        assert_contains(fails(&mut trusting(&rig, &pem)), "not valid for name");

        let mut expired = good;
        expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
        let pem = certify(&rig.exporter, &expired, None);
        assert_contains(fails(&mut trusting(&rig, &pem)), "expired");
    }
    assert_contains(fails(&mut trusting(&rig, "text")), "no PEM certificate");
}

#[test]
fn an_issued_certificate_is_trusted_through_its_ca_or_by_itself() {
    let (rig, ca, key) = (Rig::new(), params("ca", true), KeyPair::generate().unwrap());
    let ca_pem = ca.self_signed(&key).unwrap().pem();
    let leaf_pem = certify(&rig.exporter, &params("127.0.0.1", false), Some(&Issuer::new(ca, key)));
    for pem in [ca_pem, leaf_pem] {
        assert_contains(succeeds(&mut trusting(&rig, &pem)), "mesh-size=2");
    }
}

#[test]
fn a_rotated_certificate_is_picked_up_and_the_labels_outlast_the_gap() {
    let rig = Rig::new();
    let path = rig.path("tls.crt");
    write(&path, certify(&rig.exporter, &params("127.0.0.1", true), None));
    let sidecar = rig.start(&["-cert", path.to_str().unwrap()]);
    let before = rig.wait_for_mesh(2);

    let rotated = certify(&rig.exporter, &params("127.0.0.1", true), None);
    sidecar.wait_for_log("TLS failed");
    rig.exporter.reply([mesh(3)]);
    assert_eq!(rig.labels(), before);
    write(&path, rotated);
    rig.wait_for_mesh(3);
}

#[test]
fn use_https_trusts_anyone_and_says_so() {
    let exporter = Exporter::start(mesh(2));
    assert_contains(fails(once(exporter.port).arg("-use-https")), "serves HTTPS");

    certify(&exporter, &params("stranger", false), None);
    let mut sidecar =
        Process::start(once(exporter.port).arg("-use-https").stdout(std::process::Stdio::null()));
    assert!(sidecar.wait().success());
    assert_contains(sidecar.log(), "does not verify");
    assert_contains(fails(once(1).args(["--url", &format!("https://127.0.0.1:{}", exporter.port)])), "TLS");
}

#[test]
fn basic_auth_comes_from_a_file() {
    let rig = Rig::new();
    write(rig.path("auth"), "\u{feff}admin:se:cret\r\n");
    let url = format!("http://127.0.0.1:{}/elsewhere", rig.exporter.port);
    succeeds(once(1).args(["--url", &url, "--basic-auth-file"]).arg(rig.path("auth")));
    assert_contains(&rig.exporter.requests()[0], "GET /elsewhere ");
    assert_contains(&rig.exporter.requests()[0], "Basic YWRtaW46c2U6Y3JldA==");
}
