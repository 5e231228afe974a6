"""The release's client beside a live table."""

from calibfeed import Client
from harness.live import numbered, open_writer


def test_its_client_lists_a_live_table_and_reads_it_only_after_the_seal(release, server):
    writer = open_writer(Client(server.address))
    writer.put(numbered(400, 403))
    seen = release.call("list_and_read", server.address, writer.id)
    assert writer.id in seen["listed"]
    assert all("Upgrade calibfeed" in outcome for outcome in seen["batches"])
    writer.seal()
    assert release.call("list_and_read", server.address, writer.id)["batches"] == [3, 3]
