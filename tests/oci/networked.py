"""Tries a runtime's network on the make-believe machine of tests/network/world.py."""

import sys

import rollbox
from tests.network import far_side
from tests.network.far_side import HOST_PUBLIC, OTHER, PRIVATE, PUBLIC
from tests.network.probes import expect, output, pids, python, talk
from tests.network.world import is_inside

DOWNLOAD = """import socket
peer = socket.create_connection(("example.test", 80))
peer.send(b"GET /mebibytes/4 HTTP/1.0\\r\\n\\r\\n")
print(len(peer.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2]))"""

if __name__ == "__main__":
    assert is_inside()
    own = f"{HOST_PUBLIC}:{far_side.serve(far_side.Tcp(('', 0), far_side.Web)).server_address[1]}"
    with rollbox.connect(settings={"isolation": sys.argv[1], "pool": 0}) as host:
        with host.sandbox(network="outbound") as box:
            expect(box, open=[PUBLIC, "other.test", f"udp:{PUBLIC}:7"], closed=[PRIVATE[0], own])
            assert int(output(box, python(DOWNLOAD))) == 4 << 20
            # gVisor's own stack hears of the cut only when it next sends.
            process, _ = talk(box, "other.test", later=box.isolation == "runsc")
            box.set_network(["example.test"])
            process.write("\n")
            assert process.wait().stdout == b"ended\n"
            expect(box, open=["example.test"], closed=[OTHER], unknown=["other.test"])
            with box.fork(1, network="none")[0] as child:
                expect(child, closed=[PUBLIC], unknown=["example.test"])
            box.set_network("none")
            expect(box, closed=[PUBLIC], unknown=["example.test"])
        assert not pids("slirp4netns")
