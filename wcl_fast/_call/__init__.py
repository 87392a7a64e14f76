"""The way from a public function to a back end. Nothing here is public.

A call goes through `arguments`, `call`, and `autograd` (or `custom_ops` when it is compiled) to `backends`.
"""
