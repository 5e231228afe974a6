import numpy as np

from calibfeed_server.pipeline.items import Origin, Sample
from calibfeed_server.pipeline.records.hashing import sample_checksums
from calibfeed_server.pipeline.samples import Samples


def checksums(*tensors):
    """The checksums of samples that have the same tokens, each with these tensors or none."""
    ids, origin = np.arange(5, dtype=np.int32), Origin(0, 0, "", "text")
    packed = [each and np.frombuffer(each, np.uint8) for each in tensors]
    samples = [Sample(origin, ids, None, 5, packed=each) for each in packed]
    return sample_checksums(Samples.of(samples, masked=False, apart=True)).tolist()


def test_a_checksum_follows_a_sample_s_tensors_and_not_its_neighbours():
    together = checksums(None, b"one", b"other")
    assert together == [*checksums(None), *checksums(b"one"), *checksums(b"other")]
    assert len(set(together)) == 3
