"""The federation's certificate authority."""

from fedids_server.membership.authority import CertificateAuthority


def test_crash_during_rotation_keeps_old_authority(tmp_path):
    before = CertificateAuthority(tmp_path / "authority.json").trusted
    (tmp_path / "authority-retiring.json").write_bytes((tmp_path / "authority.json").read_bytes())
    after = CertificateAuthority(tmp_path / "authority.json")
    assert (after.trusted, after.is_rotating) == (before, False)
