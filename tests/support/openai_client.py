"""OpenAI's own client, for a server on plain HTTP."""

import ssl

import openai

# Each client would otherwise read the system's certificates, which takes longer than most tests.
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def openai_client(url, key, timeout=120):
    transport = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=timeout, http_client=transport)
