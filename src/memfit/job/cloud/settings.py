"""A provider's usual settings, as obstore takes them.

obstore reads most of the environment itself, and asks for a pod's or an instance's role when it finds no
key. This adds what the providers' own tools read and it does not.
"""

import configparser
import os
import re
from pathlib import Path
from typing import Final

from memfit.errors import InputError

_ENDPOINTS: Final = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_PREFIXES: Final = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
CREDENTIAL_ADVICE: Final = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or the machine's role",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS or the machine's service account",
    "az": "AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY, or the machine's identity",
}

_AWS_KEYS: Final = ("access_key_id", "secret_access_key", "session_token")
_AWS_PROGRAMS: Final = ("sso_session", "sso_start_url", "role_arn", "credential_process", "login_session")
_AZURE_TOOL: Final = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}
_AZURE_CONNECTION: Final = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}


def environment_of(provider: str) -> tuple[tuple[str, str], ...]:
    """A client is kept for as long as these stay the same."""
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(_PREFIXES[provider]))


def store_settings(provider: str) -> dict[str, str]:
    settings = _aws_profile() if provider == "s3" else _azure() if provider == "az" else {}
    if endpoint := next(filter(None, map(os.environ.get, _ENDPOINTS[provider])), None):
        settings["base_url" if provider == "gs" else "endpoint"] = endpoint.rstrip("/")
    return settings


def trust_settings(provider: str, endpoint: str) -> dict[str, bool | bytes]:
    if endpoint.startswith("http://"):
        return {"allow_http": True}
    if provider != "s3" or not (path := os.environ.get("AWS_CA_BUNDLE")):
        return {}
    try:
        return {"root_certificate": Path(path).expanduser().read_bytes()}
    except OSError as error:
        raise InputError(f"AWS_CA_BUNDLE names {path}, which cannot be read: {error.strerror}") from None


def _aws_profile() -> dict[str, str]:
    """In the order of the AWS CLI: the environment, the credentials file, and then the config file."""
    get = os.environ.get
    variable = next(filter(get, ("AWS_PROFILE", "AWS_DEFAULT_PROFILE")), "")
    name, config = get(variable, "default"), get("AWS_CONFIG_FILE", "~/.aws/config")
    profile = _section(config, f"profile {name}") or (_section(config, name) if name == "default" else {})
    has_keys = get("AWS_ACCESS_KEY_ID") or get("AWS_WEB_IDENTITY_TOKEN_FILE") or get("AWS_SKIP_SIGNATURE")
    settings = {}
    if not has_keys:
        profile |= _section(get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"), name)
        settings = {key: profile[f"aws_{key}"] for key in _AWS_KEYS if f"aws_{key}" in profile}
        # Going on would act as the machine's role, or as the profile's user instead of its role.
        if "role_arn" in profile or (not settings and profile.keys() & _AWS_PROGRAMS):
            raise InputError(
                f"the AWS profile {name!r} gets its keys from another program, which memfit does not run: "
                'first run `eval "$(aws configure export-credentials --format env)"`'
            )
        if variable and not profile:
            raise InputError(f"{variable} names {name!r}, and there is no such profile: correct or unset it")
    if "region" in profile and not (get("AWS_REGION") or get("AWS_DEFAULT_REGION")):
        settings["region"] = profile["region"]
    # A profile may name a section that has each service's settings, indented under the service's name.
    for_s3 = _section(config, f"services {profile.get('services')}").get("s3", "")
    own = re.search(r"(?m)^endpoint_url\s*=\s*(\S+)", for_s3)
    if endpoint := own[1] if own else profile.get("endpoint_url"):
        settings["endpoint"] = endpoint.rstrip("/")
    return settings


def _section(path: str, name: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(os.path.expanduser(path), encoding="utf-8-sig")
        return dict(parser[name]) if parser.has_section(name) else {}
    except (configparser.Error, UnicodeError):
        pass  # its message quotes the line, which may be a key
    raise InputError(f"{path} is not a valid file of AWS settings: repair it, or write it with aws configure")


def _azure() -> dict[str, str]:
    settings = {key: os.environ[name] for name, key in _AZURE_TOOL.items() if os.environ.get(name)}
    for pair in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        name, _, value = pair.strip().partition("=")
        if key := _AZURE_CONNECTION.get(name.lower()):
            settings[key] = value.rstrip("/") if key == "endpoint" else value
    return settings
