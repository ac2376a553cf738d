from tests.lab.synthetic import write_sweep
from tests.support.minio import Minio


def test_results_are_copied_to_a_prefix_of_their_own(lab, tmp_path, monkeypatch):
    folder = write_sweep(tmp_path / "run", 10, seed=7)
    with Minio(tmp_path) as minio:
        monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
        code, _, err = lab("report", folder, "--upload", "s3://no-such-bucket/lab")
        assert code == 1 and "NoSuchBucket" in err and (folder / "report.html").exists()
        bucket = minio.bucket()
        code, _, err = lab("report", folder, "--upload", f"{bucket}/lab/")
        assert code == 0 and f"{bucket}/lab/20260105T101404Z-7/" in err
        for path in folder.iterdir():
            stored = minio.client().get_object(Bucket=bucket[5:], Key=f"lab/20260105T101404Z-7/{path.name}")
            assert stored["Body"].read() == path.read_bytes()
