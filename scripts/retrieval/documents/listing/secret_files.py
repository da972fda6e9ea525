"""Tells the files that hold keys and passwords, by their names or by a private key inside."""

import re

from triptych.files.text import unpacked_name

_SECRET_NAME = re.compile(
    r"""(
        (.*\.)?env | \.env[._-].* | \.envrc
        | .*\.(pem|key|p8|p12|pfx|pk8|ppk|jks|keystore|kdbx|gpg|keytab|ovpn|tfvars|tfvars\.json|tfstate|kubeconfig)
        | id_(rsa|dsa|ecdsa|ed25519)([_-][\w-]*)?(\.txt)? | ssh_host_\w+_key
        | [._]netrc | \.(npmrc|pypirc|pgpass|htpasswd|git-credentials) | credentials | kubeconfig
        | (.*[._-])?(credentials|secrets?|service[_-]?account([_-]?key)?)\.(json|ya?ml|toml|ini|cfg|conf|properties|xml)
        | client_secret.*\.json
    )(\.(bak|old|orig|backup))?""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# The key itself must follow, so that a manual which only mentions the first line is read. JSON spells a line end as \n.
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?=(?:(?!-----).){0,200}?[A-Za-z0-9+/]{40})"
    r"(?:(?!-----).){0,20000}",
    re.DOTALL,
)


def is_secret(name: str) -> bool:
    """`name` is a file's own name, or the last part of a glob."""
    return _SECRET_NAME.fullmatch(unpacked_name(name)) is not None
